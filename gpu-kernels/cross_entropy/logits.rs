//! A row of logits, and the passes over it.

use super::{
    definition::Target,
    part::{AroundTarget, Part},
    rows::Args,
};
use rowfuse_rows::{
    Float, Held, Loaded, Row, Source, Span, Spans, Taken, Team, Terms, Vector,
    reduce::Sum,
    softmax::{Picked, exp},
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

    #[inline(always)]
    fn terms(&self, logits: Taken<T>, base: f32) -> Terms<T> {
        self.args.definition.softcap.terms(logits.open(), base, 1.0)
    }

    /// This thread's part of the row.
    #[inline(always)]
    pub fn measure(&self) -> Part {
        let (definition, column) = (&self.args.definition, self.target.column());
        let part = self.held.fold_under_max(
            self.spans,
            Part::EMPTY,
            |part, largest| {
                part.under((part.softmax.max).max(definition.softcap.apply_to::<T>(largest)))
            },
            #[inline(always)]
            |part, span, logits| {
                part.add(
                    definition,
                    span,
                    column,
                    self.terms(logits, part.softmax.max),
                )
            },
        );
        part.with(self.around_target(part.softmax.max))
    }

    /// An f32 cannot hold both a large maximum and the logarithm of the sum, so that is taken again.
    #[inline(always)]
    pub fn softmax_near(&self, team: &Team, lse: f32) -> Picked {
        let (take, column) = (|span| self.held.take(span), self.target.column());
        let others = self.spans.fold_with(
            take,
            0.0,
            #[inline(always)]
            |sum, span, logits| sum + span.without(column).sum_of(self.terms(logits, lse).terms),
        );
        let around = self.around_target(lse);
        let Sum([own, others]) = team.combine(Sum([around.own, others + around.others]));
        Picked {
            max: lse,
            own,
            others,
        }
    }

    #[inline(always)]
    fn around_target(&self, base: f32) -> AroundTarget {
        let column = self.target.column();
        let found = self.spans.at(
            column,
            #[inline(always)]
            |span| {
                let logits = self.held.take(span);
                let logit = self.capped_at(span, column, logits);
                let others =
                    span.choose(column, Vector::splat(0.0), self.terms(logits, base).terms);
                AroundTarget {
                    logit: Some(logit),
                    own: exp(logit - base),
                    others: span.sum_of(others),
                }
            },
        );
        found.unwrap_or_default()
    }

    /// It is capped as a maximum is, so that the two are equal in a confident row.
    fn capped_at(&self, span: Span<T>, column: u32, logits: Taken<T>) -> f32 {
        (self.args.definition.softcap).apply_to::<T>(span.only(column, logits.open()).sum())
    }

    #[inline(always)]
    pub fn store_gradient(&self, softmax: Picked, scale: f32) {
        let (definition, line) = (&self.args.definition, self.args.gradient.line(self.row));
        if let Target::Ignored = self.target {
            return (self.spans).for_each(|span| line.store(span, Vector::splat(0.0)));
        }
        let (softcap, is_smoothed) = (definition.softcap, definition.smoothing != 0.0);
        let (column, slopes) = (
            self.target.column(),
            definition.slopes(softmax, self.target, scale),
        );
        // Its logit is read before the gradient may overwrite it.
        let at_target = self.spans.at(
            column,
            #[inline(always)]
            |span| {
                let logit = Vector::splat(self.capped_at(span, column, self.held.take(span)));
                let mut gradient = Vector::splat(slopes.at_target);
                if is_smoothed {
                    gradient =
                        gradient + definition.level(span.narrowed_to(column), slopes.on_weight);
                }
                softcap.backward(logit, gradient).lane(0)
            },
        );
        self.spans.for_each_with(
            |span| self.held.take(span),
            #[inline(always)]
            |span, logits| {
                let Terms {
                    capped,
                    terms,
                    sloped,
                } = softcap.terms(logits.open(), softmax.max, slopes.on_term);
                // The two may cancel, so they must share the slope and its error.
                let gradient = if is_smoothed {
                    let level = definition.level(span, slopes.on_weight);
                    softcap.backward(capped, terms.mul_add(Vector::splat(slopes.on_term), level))
                } else {
                    sloped
                };
                line.store(span, gradient);
            },
        );
        // One more store costs less than looking for the target in every span.
        if let Some(gradient) = at_target {
            self.spans.at(column, |span| {
                line.store(span.narrowed_to(column), Vector::splat(gradient))
            });
        }
    }
}
