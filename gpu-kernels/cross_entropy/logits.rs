//! A row of logits, and the passes over it.

use super::{
    definition::{Slopes, Target},
    part::{AroundTarget, Part},
    rows::Args,
};
use rowfuse_rows::{
    Float, Gain, Held, Loaded, Row, Source, Span, Spans, Taken, Team, Terms, Vector,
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
    /// Whether the warp's logits are known to be near the softcap's centre.
    are_near: bool,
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
            are_near: false,
        }
    }

    #[inline(always)]
    fn terms(&self, logits: Taken<T>, base: f32) -> Terms<T> {
        self.args
            .definition
            .softcap
            .terms(logits.open(), base, Gain::default(), false)
    }

    /// This thread's part of the row.
    #[inline(always)]
    pub fn measure(&mut self) -> Part {
        let softcap = self.args.definition.softcap;
        let raise = |part: Part, largest| {
            part.under((part.softmax.max).max(softcap.apply_to::<T>(largest)))
        };
        let part = if softcap.has_near_passes() && self.held.is_on_chip() {
            let peak = self.held.peak(self.spans);
            let part = raise(Part::EMPTY, peak.value());
            self.are_near = softcap.are_near(peak.magnitude());
            match self.are_near {
                true => self.add_spans::<true>(part),
                false => self.add_spans::<false>(part),
            }
        } else {
            self.held.fold_under_max(
                self.spans,
                Part::EMPTY,
                raise,
                #[inline(always)]
                |part, span, logits| self.add(part, span, logits, false),
            )
        };
        part.with(self.around_target(part.softmax.max))
    }

    #[inline(always)]
    fn add_spans<const ARE_NEAR: bool>(&self, part: Part) -> Part {
        self.spans.fold_with(
            |span| self.held.take(span),
            part,
            #[inline(always)]
            |part, span, logits| self.add(part, span, logits, ARE_NEAR),
        )
    }

    #[inline(always)]
    fn add(&self, part: Part, span: Span<T>, logits: Taken<T>, are_near: bool) -> Part {
        let definition = &self.args.definition;
        let terms =
            (definition.softcap).terms(logits.open(), part.softmax.max, Gain::default(), are_near);
        part.add(definition, span, self.target.column(), terms)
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
        match self.are_near {
            true => self.store_spans::<true>(softmax.max, slopes),
            false => self.store_spans::<false>(softmax.max, slopes),
        }
        // One more store costs less than looking for the target in every span.
        if let Some(gradient) = at_target {
            self.spans.at(column, |span| {
                line.store(span.narrowed_to(column), Vector::splat(gradient))
            });
        }
    }

    #[inline(always)]
    fn store_spans<const ARE_NEAR: bool>(&self, max: f32, slopes: Slopes) {
        let (definition, line) = (&self.args.definition, self.args.gradient.line(self.row));
        let softcap = definition.softcap;
        let gain = softcap.gain(slopes.on_term, max);
        self.spans.for_each_with(
            |span| self.held.take(span),
            #[inline(always)]
            |span, logits| {
                let Terms {
                    capped,
                    terms,
                    sloped,
                } = softcap.terms(logits.open(), max, gain, ARE_NEAR);
                // The two may cancel, so they must share the slope and its error.
                let gradient = if definition.smoothing != 0.0 {
                    let level = definition.level(span, slopes.on_weight);
                    softcap.backward(capped, terms.mul_add(Vector::splat(slopes.on_term), level))
                } else {
                    sloped
                };
                line.store(span, gradient);
            },
        );
    }
}
