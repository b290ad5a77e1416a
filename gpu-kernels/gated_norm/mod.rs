//! RMSNorm with a gate: `norm(x) * silu(gate)`, or `norm(x * silu(gate))`.
//!
//! A group of columns is a row here, and a token's groups are a slab.

pub mod entries;

use crate::{
    activation::silu,
    fused_backward::{self, Fused, Pass, Seen},
    norm::{Norm, Rms, Statistics, Weighting},
};
use rowfuse_rows::{Float, Room, Row, Rows, Source, Span, Spans, Stash, Team, Vector};

/// The forward has no gradients and no sums, and writes `norm.rstd`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub is_gate_first: bool,
    pub eps: f32,
    pub weighting: Weighting,
    pub x: Rows,
    pub gate: Rows,
    /// The same in every slab.
    pub weight: Rows,
    pub y: Rows,
    pub norm: fused_backward::Args,
    pub dy: Rows,
    pub dx: Rows,
    pub dgate: Rows,
}

pub fn forward<T: Float>(args: &Args) {
    let team = Team::new(args.norm.tiling);
    let inputs = Inputs::new(args, Pass::Dx(&team));
    let spans = |row| team.spans::<T>(args.x.line(row)).of(row);
    team.start(|row| inputs.prefetch(spans(row), row));

    let fetch = |row| inputs.fetch(spans(row), row);
    team.for_each_row(fetch, |row| {
        let input = |span| inputs.normalised_input(row, span);
        let statistics = Rms::statistics(&team, spans(row), input, args.eps);
        spans(row).for_each_with(
            |span| args.weighting.factor(&inputs.weight.at(row), span),
            #[inline(always)]
            |span, factor| {
                let y = args.weighting.rounded(statistics.normalize(input(span))) * factor;
                args.y
                    .line(row)
                    .store(span, y * inputs.last_gate(row, span));
            },
        );
        if team.is_leader() {
            args.norm.rstd.set(row, statistics.rstd);
        }
    });
}

struct Inputs<'a> {
    args: &'a Args,
    x: Stash<Rows>,
    gate: Stash<Rows>,
    dy: Stash<Rows>,
    weight: Stash<Rows>,
}

impl<'a> Inputs<'a> {
    #[inline(always)]
    fn new(args: &'a Args, pass: Pass) -> Self {
        Self {
            args,
            x: pass.stash(args.x, Room::Staged),
            gate: pass.stash(args.gate, Room::Staged),
            dy: pass.stash(args.dy, Room::Staged),
            weight: pass.stash(args.weight, Room::Kept),
        }
    }

    #[inline(always)]
    fn normalised_input<T: Float>(&self, row: Row, span: Span<T>) -> Vector<T> {
        let x = self.x.at(row).read(span);
        match self.args.is_gate_first {
            true => x * silu(self.gate.at(row).read(span)).value,
            false => x,
        }
    }

    /// What the weighted row is multiplied by.
    #[inline(always)]
    fn last_gate<T: Float>(&self, row: Row, span: Span<T>) -> Vector<T> {
        match self.args.is_gate_first {
            true => Vector::splat(1.0),
            false => silu(self.gate.at(row).read(span)).value,
        }
    }
}

impl<T: Float> Fused<T> for Inputs<'_> {
    type Norm = Rms;

    fn spans(&self, team: &Team) -> Spans<T> {
        team.spans(self.args.x.line(team.row(0)))
    }

    #[inline(always)]
    fn prefetch(&self, spans: Spans<T>, row: Row) {
        self.x.prefetch(spans, row);
        self.gate.prefetch(spans, row);
        self.dy.prefetch(spans, row);
        self.weight.prefetch(spans, row);
    }

    #[inline(always)]
    fn fetch(&self, spans: Spans<T>, row: Row) {
        let spans = spans.recomputed();
        self.x.fetch(spans, row);
        self.gate.fetch(spans, row);
        self.dy.fetch(spans, row);
        self.weight.fetch(spans, row);
    }

    #[inline(always)]
    fn see(&self, row: Row, span: Span<T>, statistics: Statistics) -> Seen<T> {
        let weighting = self.args.weighting;
        let normalized = statistics.normalize(self.normalised_input(row, span));
        let dweighted = self.dy.at(row).read(span) * self.last_gate(row, span);
        Seen {
            normalized,
            gradient: dweighted * weighting.factor(&self.weight.at(row), span),
            terms: [
                dweighted * weighting.rounded(normalized),
                Vector::splat(0.0),
            ],
        }
    }

    #[inline(always)]
    fn store(&self, row: Row, span: Span<T>, normalized: Vector<T>, dx: Vector<T>) {
        let (args, gate) = (self.args, silu(self.gate.at(row).read(span)));
        let (dx, dgated) = if args.is_gate_first {
            (dx * gate.value, dx * self.x.at(row).read(span))
        } else {
            let factor = args.weighting.factor(&self.weight.at(row), span);
            let weighted = args.weighting.rounded(normalized) * factor;
            (dx, self.dy.at(row).read(span) * weighted)
        };
        args.dx.line(row).store(span, dx);
        args.dgate.line(row).store(span, dgated * gate.slope);
    }
}

pub fn with_sums<T: Float>(args: &Args) {
    fused_backward::with_sums::<T, _>(&args.norm, |pass| Inputs::new(args, pass));
}

pub fn dx<T: Float>(args: &Args) {
    fused_backward::dx::<T, _>(&args.norm, |pass| Inputs::new(args, pass));
}

pub fn sums<T: Float>(args: &Args) {
    fused_backward::sums::<T, _>(&args.norm, |pass| Inputs::new(args, pass));
}
