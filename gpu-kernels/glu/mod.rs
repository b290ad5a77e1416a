//! Gated linear units: `activation(gate) * up`.

pub mod entries;

use crate::{
    activation::{self, Activated},
    fp8,
};
use rowfuse_device::math::min_or_nan;
use rowfuse_rows::{
    Alternating, Float, Row, Rows, Source, Span, Spans, Stash, Strided, Team, Tiling, Vector,
};

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    /// gpt-oss's, which also clamps `up` and adds 1 to it.
    Clamped,
}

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
                let [gate, up] = args.factors(sides);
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
                let ([gate, up], dy) = (args.factors(sides), dy.open());
                let gradients = [dy * up.value * gate.slope, dy * gate.value * up.slope];
                args.gradients.store(row, span, gradients);
                args.y.line(row).store(span, gate.value * up.value);
            },
        )
    });
}

impl Args {
    /// The two things that are multiplied.
    #[inline(always)]
    fn factors<T: Float>(&self, [gate, up]: [Vector<T>; 2]) -> [Activated<T>; 2] {
        let as_it_is = Activated {
            value: up,
            slope: Vector::splat(1.0),
        };
        match self.activation {
            Activation::Silu => [activation::silu(gate), as_it_is],
            Activation::Gelu => [activation::gelu(gate), as_it_is],
            Activation::GeluTanh => [activation::gelu_tanh(gate), as_it_is],
            Activation::Clamped => clamped(gate, up, self.limit),
        }
    }
}

#[inline(always)]
fn clamped<T: Float>(gate: Vector<T>, up: Vector<T>, limit: f32) -> [Activated<T>; 2] {
    let Activated { value, slope } = activation::swish(gate.map(|it| min_or_nan(it, limit)), 1.702);
    let slope = slope.zip(gate, |slope, gate| if gate > limit { 0.0 } else { slope });
    let of_up = Activated {
        value: up.map(|it| 1.0 - min_or_nan(-min_or_nan(it, limit), limit)),
        slope: up.map(|it| if it.abs() <= limit { 1.0 } else { 0.0 }),
    };
    [Activated { value, slope }, of_up]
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
