//! A norm that is modulated: `norm(x) * (1 + scale) + shift`, with a scale and a shift for each sample.

pub mod entries;

use crate::{
    fused_backward::{self, Fused, Pass, Seen},
    norm::{Norm, Statistics, Weighting},
};
use core::marker::PhantomData;
use rowfuse_rows::{
    Float, Line, Nested, PerColumn, Room, Row, Rows, Source, Span, Spans, Stash, Team, Vector,
};

/// The forward has no gradients and no sums, and writes the statistics of `norm`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub eps: f32,
    pub weighting: Weighting,
    /// Whether each row has a scale and a shift of its own.
    pub is_per_row: bool,
    /// Whether the sums are dweight and dbias, rather than dscale and dshift.
    pub sums_parameters: bool,
    pub x: Rows,
    pub y: Rows,
    pub scale: Nested,
    pub shift: Nested,
    pub weight: PerColumn,
    pub bias: PerColumn,
    pub norm: fused_backward::Args,
    pub dy: Rows,
    pub dx: Rows,
    /// Present only with `is_per_row`, which leaves nothing to sum.
    pub dscale: Nested,
    pub dshift: Nested,
}

pub fn forward<T: Float, N: Norm>(args: &Args) {
    let team = Team::new(args.norm.tiling);
    let inputs = Inputs::<N>::new(args, Pass::Dx(&team));
    let spans = |row| team.spans::<T>(args.x.line(row)).of(row);
    team.start(|row| inputs.prefetch(spans(row), row));

    let fetch = |row| inputs.fetch(spans(row), row);
    team.for_each_row(fetch, |row| {
        let x = |span| inputs.x.at(row).read(span);
        let statistics = N::statistics(&team, spans(row), x, args.eps);
        let (scale, shift) = (inputs.scale.at(row), inputs.shift.at(row));
        spans(row).for_each_with(
            |span| (scale.read(span), shift.read(span)),
            #[inline(always)]
            |span, (scale, shift)| {
                let y = inputs.affine(row, span, statistics.normalize(x(span)));
                let y = y.mul_add(scale + 1.0, shift);
                args.y.line(row).store(span, y);
            },
        );
        if team.is_leader() {
            args.norm.mean.set(row, statistics.mean);
            args.norm.rstd.set(row, statistics.rstd);
        }
    });
}

struct Inputs<'a, N> {
    args: &'a Args,
    x: Stash<Rows>,
    dy: Stash<Rows>,
    scale: Stash<Nested>,
    shift: Stash<Nested>,
    weight: Stash<Line>,
    bias: Stash<Line>,
    norm: PhantomData<N>,
}

impl<'a, N> Inputs<'a, N> {
    #[inline(always)]
    fn new(args: &'a Args, pass: Pass) -> Self {
        let room = if args.is_per_row {
            Room::Staged
        } else {
            Room::Kept
        };
        Self {
            args,
            x: pass.stash(args.x, Room::Staged),
            dy: pass.stash(args.dy, Room::Staged),
            scale: pass.stash(args.scale, room),
            shift: pass.stash(args.shift, room),
            weight: pass.stash(args.weight.line(), Room::Kept),
            bias: pass.stash(args.bias.line(), Room::Kept),
            norm: PhantomData,
        }
    }

    /// The norm before it is modulated.
    #[inline(always)]
    fn affine<T: Float>(&self, row: Row, span: Span<T>, normalized: Vector<T>) -> Vector<T> {
        let (weighting, bias) = (self.args.weighting, self.bias.at(row));
        let y = weighting.rounded(normalized) * weighting.factor(&self.weight.at(row), span);
        if bias.is_present() {
            y + bias.read(span)
        } else {
            y
        }
    }
}

impl<T: Float, N: Norm> Fused<T> for Inputs<'_, N> {
    type Norm = N;

    fn spans(&self, team: &Team) -> Spans<T> {
        team.spans(self.args.x.line(team.row(0)))
    }

    #[inline(always)]
    fn prefetch(&self, spans: Spans<T>, row: Row) {
        self.x.prefetch(spans, row);
        self.dy.prefetch(spans, row);
        self.scale.prefetch(spans, row);
        self.shift.prefetch(spans, row);
    }

    #[inline(always)]
    fn fetch(&self, spans: Spans<T>, row: Row) {
        self.x.fetch(spans, row);
        self.dy.fetch(spans, row);
        self.scale.fetch(spans, row);
        self.shift.fetch(spans, row);
        self.weight.fetch(spans, row);
        self.bias.fetch(spans, row);
    }

    #[inline(always)]
    fn see(&self, row: Row, span: Span<T>, statistics: Statistics) -> Seen<T> {
        let (weighting, dy) = (self.args.weighting, self.dy.at(row).read(span));
        let normalized = statistics.normalize(self.x.at(row).read(span));
        let daffine = dy.mul_add(self.scale.at(row).read(span), dy);
        Seen {
            normalized,
            gradient: daffine * weighting.factor(&self.weight.at(row), span),
            terms: match self.args.sums_parameters {
                true => [daffine * weighting.rounded(normalized), daffine],
                false => [dy * self.affine(row, span, normalized), dy],
            },
        }
    }

    #[inline(always)]
    fn store(&self, row: Row, span: Span<T>, normalized: Vector<T>, dx: Vector<T>) {
        let args = self.args;
        args.dx.line(row).store(span, dx);
        if args.is_per_row {
            let dy = self.dy.at(row).read(span);
            (args.dscale.line(row)).store(span, dy * self.affine(row, span, normalized));
            args.dshift.line(row).store(span, dy);
        }
    }
}

pub fn with_sums<T: Float, N: Norm>(args: &Args) {
    fused_backward::with_sums::<T, _>(&args.norm, |pass| Inputs::<N>::new(args, pass));
}

pub fn dx<T: Float, N: Norm>(args: &Args) {
    fused_backward::dx::<T, _>(&args.norm, |pass| Inputs::<N>::new(args, pass));
}

/// It serves both norms, as an absent mean reads as 0.
pub fn sums<T: Float>(args: &Args) {
    fused_backward::sums::<T, _>(&args.norm, |pass| {
        Inputs::<crate::norm::Layer>::new(args, pass)
    });
}
