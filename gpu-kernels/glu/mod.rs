//! Gated linear units: `activation(gate) * up`.

pub mod entries;

pub use crate::activation::Activation;
use crate::fp8;
use rowfuse_rows::{
    Alternating, Float, Row, Rows, Source, Span, Spans, Stash, Strided, Team, Tiling, Vector,
};

/// The gate and up, or their gradients. Either the first two are absent, or the last.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sides {
    pub gate: Strided,
    pub up: Strided,
    pub alternating: Alternating,
}

/// The backward writes `y` too, if it is present.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub activation: Activation,
    pub limit: f32,
    pub inputs: Sides,
    pub y: Rows,
    pub dy: Rows,
    pub gradients: Sides,
    pub fp8: fp8::Args,
}

pub fn forward<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let inputs = Inputs::new(&team, args);
    let spans = |row| team.spans::<T>(args.inputs.gate.line(row)).of(row);
    team.start(|row| inputs.prefetch(spans(row), row));

    let mut output = fp8::Output::new(args.y, args.fp8);
    let fetch = |row| inputs.fetch(spans(row), row);
    team.for_each_row(fetch, |row| {
        spans(row).for_each_with(
            |span| inputs.read(row, span),
            #[inline(always)]
            |span, sides| {
                let [gate, up] = args.activation.factors(args.limit, sides);
                output.store(row, span, gate.value * up.value);
            },
        )
    });
}

pub fn backward<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let inputs = Inputs::new(&team, args);
    let spans = |row| team.spans::<T>(args.inputs.gate.line(row)).of(row);
    team.start(|row| inputs.prefetch(spans(row), row));

    let fetch = |row| inputs.fetch(spans(row), row);
    team.for_each_row(fetch, |row| {
        spans(row).for_each_with(
            |span| (inputs.read(row, span), inputs.dy.at(row).take(span)),
            #[inline(always)]
            |span, (sides, dy)| {
                let ([gate, up], dy) = (args.activation.factors(args.limit, sides), dy.open());
                let gradients = [dy * up.value * gate.slope, dy * gate.value * up.slope];
                args.gradients.store(row, span, gradients);
                args.y.line(row).store(span, gate.value * up.value);
            },
        )
    });
}

impl Sides {
    #[inline(always)]
    fn store<T: Float>(&self, row: Row, span: Span<T>, [gate, up]: [Vector<T>; 2]) {
        if self.alternating.is_present() {
            self.alternating.store(row, span, [gate, up]);
        }
        self.gate.line(row).store(span, gate);
        self.up.line(row).store(span, up);
    }
}

struct Inputs {
    gate: Stash<Strided>,
    up: Stash<Strided>,
    alternating: Alternating,
    dy: Stash<Rows>,
}

impl Inputs {
    fn new(team: &Team, args: &Args) -> Self {
        Self {
            gate: Stash::new(team, args.inputs.gate),
            up: Stash::new(team, args.inputs.up),
            alternating: args.inputs.alternating,
            dy: Stash::new(team, args.dy),
        }
    }

    fn prefetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        self.gate.prefetch(spans, row);
        self.up.prefetch(spans, row);
        self.dy.prefetch(spans, row);
    }

    fn fetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        self.gate.fetch(spans, row);
        self.up.fetch(spans, row);
        self.dy.fetch(spans, row);
    }

    #[inline(always)]
    fn read<T: Float>(&self, row: Row, span: Span<T>) -> [Vector<T>; 2] {
        match self.alternating.is_present() {
            true => self.alternating.load(row, span),
            false => [self.gate.at(row).read(span), self.up.at(row).read(span)],
        }
    }
}
