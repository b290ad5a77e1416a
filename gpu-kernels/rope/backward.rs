//! The gradient of a rotation, and of the norm before it.

use super::{Args, Inputs, turned};
use crate::{
    fused_backward::{self, Fused, Seen},
    norm::{Rms, Statistics},
};
use rowfuse_rows::{Float, Row, Source, Span, Spans, Team, Vector};

pub fn without_norm<T: Float>(args: &Args) {
    let team = Team::new(args.norm.tiling);
    let inputs = Inputs::new(args, Some(&team));
    let spans: Spans<T> = inputs.spans(&team);
    team.start(|row| inputs.prefetch(spans, row));

    let fetch = |row| inputs.fetch(spans, row);
    team.for_each_row(
        fetch,
        #[inline(always)]
        |row| {
            let dx = args.output.line(row);
            (spans.of(row)).for_each(
                #[inline(always)]
                |span| dx.store(span, inputs.turned_back(row, span)),
            );
        },
    );
}

impl Inputs<'_> {
    /// The gradient of what was rotated.
    #[inline(always)]
    fn turned_back<T: Float>(&self, row: Row, span: Span<T>) -> Vector<T> {
        let dy = self.dy.at(row);
        let own = dy.read(span);
        let across = self.pairing.partners(
            span,
            #[inline(always)]
            |span| dy.read(span) * self.sin.read(row, span),
        );
        let [first, second] = turned(own, self.cos.read(row, span), across);
        self.pairing.choose(span, [first, second, own])
    }
}

impl<T: Float> Fused<T> for Inputs<'_> {
    type Norm = Rms;

    fn spans(&self, team: &Team) -> Spans<T> {
        self.pairing.spans(team, self.args.dy.line(team.row(0)))
    }

    #[inline(always)]
    fn prefetch(&self, spans: Spans<T>, row: Row) {
        Inputs::prefetch(self, spans, row);
    }

    #[inline(always)]
    fn fetch(&self, spans: Spans<T>, row: Row) {
        Inputs::fetch(self, spans, row);
    }

    #[inline(always)]
    fn see(&self, row: Row, span: Span<T>, statistics: Statistics) -> Seen<T> {
        let (weighting, dweighted) = (self.args.weighting, self.turned_back(row, span));
        let normalized = statistics.normalize(self.x.at(row).read(span));
        let term = dweighted * weighting.rounded(normalized);
        Seen {
            normalized,
            gradient: dweighted * weighting.factor(&self.weight(row), span),
            terms: [term; 2],
        }
    }

    fn counts(&self, row: Row) -> [bool; 2] {
        [!self.is_key(row), self.is_key(row)]
    }

    #[inline(always)]
    fn store(&self, row: Row, span: Span<T>, _: Vector<T>, dx: Vector<T>) {
        self.args.output.line(row).store(span, dx);
    }
}

pub fn with_sums<T: Float>(args: &Args) {
    fused_backward::with_sums::<T, _>(&args.norm, |pass| Inputs::new(args, pass.team()));
}

pub fn dx<T: Float>(args: &Args) {
    fused_backward::dx::<T, _>(&args.norm, |pass| Inputs::new(args, pass.team()));
}

pub fn sums<T: Float>(args: &Args) {
    fused_backward::sums::<T, _>(&args.norm, |pass| Inputs::new(args, pass.team()));
}
