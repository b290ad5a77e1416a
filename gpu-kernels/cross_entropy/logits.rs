//! A row of logits, and the passes over it.

use super::{definition::Target, rows::Args};
use rowfuse_rows::{
    Float, Held, Loaded, Row, Source, Spans, Team, Vector,
    reduce::{Combine, Sum},
    softmax::Picked,
};

/// What a row needs besides its logits. Nothing is computed from it until the logits are on their
/// way, since a thread stalls at the first use of a load.
pub struct RowScalars {
    target: Option<i64>,
    pub upstream_of_row: Option<f32>,
    upstream: Loaded,
    denominator: Loaded,
}

impl RowScalars {
    pub fn load(args: &Args, row: Row) -> Self {
        Self {
            target: args.definition.targets.get(row),
            upstream_of_row: args.upstream_of_rows.get(row),
            upstream: args.upstream.load(),
            denominator: args.definition.denominator.load(),
        }
    }

    pub fn scale<T: Float>(&self, args: &Args) -> f32 {
        let upstream = self.upstream_of_row.or(self.upstream.value::<T>());
        upstream.unwrap_or(args.expected_upstream) / self.denominator.value::<T>().unwrap_or(1.0)
    }
}

/// One thread's part of a row.
pub struct Logits<'a, T> {
    pub args: &'a Args,
    pub row: Row,
    held: Held,
    spans: Spans<T>,
    pub target: Target,
    pub denominator: Loaded,
}

impl<'a, T: Float> Logits<'a, T> {
    pub fn new(
        args: &'a Args,
        row: Row,
        held: Held,
        spans: Spans<T>,
        scalars: &RowScalars,
    ) -> Self {
        let target = (args.definition).target::<T>(&args.tiling.domain(), scalars.target);
        Self {
            args,
            row,
            held,
            spans,
            target,
            denominator: scalars.denominator,
        }
    }

    fn capped(&self, logits: Vector<T>) -> Vector<T> {
        self.args.definition.softcap.apply(logits)
    }

    pub fn softmax(&self, team: &Team) -> Picked {
        let take = |span| self.held.take(span);
        team.combine(
            self.spans
                .fold_with(take, Picked::IDENTITY, |own, span, logits| {
                    own.include(span, self.target.column(), self.capped(logits.open()))
                }),
        )
    }

    /// An f32 cannot hold both a large maximum and the logarithm of the sum, so that is taken again.
    pub fn softmax_near(&self, team: &Team, lse: f32) -> Picked {
        let (take, near) = (
            |span| self.held.take(span),
            Picked {
                max: lse,
                ..Picked::IDENTITY
            },
        );
        let own = self.spans.fold_with(take, near, |own, span, logits| {
            own.add(
                span,
                self.target.column(),
                near.unnormalized(self.capped(logits.open())),
            )
        });
        let Sum([own, others]) = team.combine(Sum([own.own, own.others]));
        Picked {
            own,
            others,
            ..near
        }
    }

    /// The weighted sum of `logit - max`, if the loss is smoothed.
    pub fn spread(&self, team: &Team, softmax: Picked) -> f32 {
        let definition = &self.args.definition;
        let capped = |span| self.capped(self.held.read(span));
        let Sum([spread]) = match definition.smoothing != 0.0 {
            true => team.reduce(self.spans, |span| {
                Sum([definition.weighted_sum(span, capped(span) - softmax.max)])
            }),
            false => Sum::IDENTITY,
        };
        spread
    }

    pub fn find(&self, column: u32) -> Option<f32> {
        (self.spans).find(column, |span| self.capped(self.held.read(span)))
    }

    pub fn store_gradient(&self, softmax: Picked, scale: f32) {
        let (definition, line) = (&self.args.definition, self.args.gradient.line(self.row));
        if let Target::Ignored = self.target {
            return self
                .spans
                .for_each(|span| line.store(span, Vector::splat(0.0)));
        }
        let gradient = definition.gradient(softmax, self.target, scale);
        let take = |span| self.held.take(span);
        (self.spans).for_each_with(take, |span, logits| {
            line.store(span, gradient(span, self.capped(logits.open())))
        });
    }
}
