//! What one pass finds out about a row.

use super::{Args, LEAST_LOG};
use core::f32::consts::{LN_2, LOG2_E};
use rowfuse_device::math;
use rowfuse_rows::{
    Float, Peak, Span, Taken, Vector,
    reduce::{Combine, Max, Sum},
    softmax::{Picked, exp},
};

/// What one thread finds.
#[derive(Clone, Copy)]
pub struct Part<T> {
    pub distribution: Distribution,
    largest: f32,
    /// That logit after the cap, and never minus infinity.
    top: f32,
    /// Of those left of the target.
    earlier: Peak<T>,
    /// Its logit and its score, if this thread has it.
    pub target: Option<[f32; 2]>,
}

impl<T: Float> Part<T> {
    pub fn empty() -> Self {
        Self {
            distribution: Distribution::IDENTITY,
            largest: f32::NEG_INFINITY,
            top: f32::MIN,
            earlier: Peak::none(),
            target: None,
        }
    }

    /// `largest` is the largest logit so far.
    pub fn raised(self, args: &Args, largest: f32) -> Self {
        let top = self.top.max(args.softcap.apply_to::<T>(largest));
        let max = (top * args.inverse_temperature).max(f32::MIN);
        Self {
            distribution: self.distribution.under(max),
            largest,
            top,
            ..self
        }
    }

    /// Takes in logits that are not above the largest, unless the span is the target's.
    #[inline(always)]
    pub fn add(mut self, args: &Args, span: Span<T>, class: u32, logits: Taken<T>) -> Self {
        self.earlier = self.earlier.include(span.left_of(class), logits);
        let terms = self.add_moment(args, span.without(class), logits.open());
        let softmax = &mut self.distribution.softmax;
        *softmax = softmax.add_elsewhere(span, class, terms);
        self
    }

    /// Takes in that span, after the others.
    #[inline(always)]
    pub fn with_target(
        mut self,
        args: &Args,
        span: Span<T>,
        class: u32,
        logits: Vector<T>,
    ) -> Self {
        let (logit, terms) = (
            span.only(class, logits).sum(),
            self.add_moment(args, span, logits),
        );
        let score = args.softcap.apply_to::<T>(logit) * args.inverse_temperature;
        let softmax = &mut self.distribution.softmax;
        softmax.own = exp(score - softmax.max);
        softmax.others += span.sum_of(span.choose(class, Vector::splat(0.0), terms));
        let beside = Taken::Open(Vector::splat(span.max_left_of(class, logits)));
        (self.earlier, self.target) = (self.earlier.include(span, beside), Some([logit, score]));
        self
    }

    /// Returns the span's terms.
    #[inline(always)]
    fn add_moment(&mut self, args: &Args, span: Span<T>, logits: Vector<T>) -> Vector<T> {
        let powers = (args.softcap.apply(logits) - self.top) * (args.inverse_temperature * LOG2_E);
        let terms = powers.map(math::exp2);
        let added = span.dot_of(terms, powers.map(|power| power.max(LEAST_LOG)));
        self.distribution.moment = math::fma(added, LN_2, self.distribution.moment);
        terms
    }

    pub fn rivals(self) -> Rivals {
        Rivals {
            all: self.largest,
            earlier: self.earlier.value(),
        }
    }
}

/// A softmax, and the sum of `term * ln(term)` over its terms.
#[derive(Clone, Copy)]
pub struct Distribution {
    pub softmax: Picked,
    moment: f32,
}

impl Distribution {
    pub fn entropy(self) -> f32 {
        self.softmax.log_sum() - self.moment / self.softmax.sum()
    }

    fn under(self, max: f32) -> Self {
        let fall = (self.softmax.max - max).max(LEAST_LOG);
        Self {
            softmax: self.softmax.under(max),
            moment: exp(self.softmax.max - max) * (self.moment + fall * self.softmax.sum()),
        }
    }
}

impl Combine for Distribution {
    const IDENTITY: Self = Self {
        softmax: Picked::IDENTITY,
        moment: 0.0,
    };
    const WORDS: usize = Picked::WORDS + 1;

    fn combine(self, other: Self) -> Self {
        let softmax = self.softmax.combine(other.softmax);
        let moment = self.under(softmax.max).moment + other.under(softmax.max).moment;
        Self { softmax, moment }
    }

    fn over_lanes(self, width: u32) -> Self {
        let Self { softmax, moment } = self.under(Max(self.softmax.max).over_lanes(width).0);
        let Sum([own, others, moment]) =
            Sum([softmax.own, softmax.others, moment]).over_lanes(width);
        let softmax = Picked {
            own,
            others,
            ..softmax
        };
        Self { softmax, moment }
    }

    fn word(self, index: usize) -> f32 {
        if index < Picked::WORDS {
            self.softmax.word(index)
        } else {
            self.moment
        }
    }

    fn from_words(word: impl Fn(usize) -> f32) -> Self {
        Self {
            moment: word(Picked::WORDS),
            softmax: Picked::from_words(word),
        }
    }
}

/// The largest logit of the row, and the largest left of the target. They are taken before the cap,
/// whose rounding would make ties.
#[derive(Clone, Copy)]
pub struct Rivals {
    pub all: f32,
    pub earlier: f32,
}

impl Combine for Rivals {
    const IDENTITY: Self = Self {
        all: f32::NEG_INFINITY,
        earlier: f32::NEG_INFINITY,
    };
    const WORDS: usize = 2;

    fn combine(self, other: Self) -> Self {
        Self {
            all: self.all.max(other.all),
            earlier: self.earlier.max(other.earlier),
        }
    }

    fn word(self, index: usize) -> f32 {
        [self.all, self.earlier][index]
    }

    fn from_words(word: impl Fn(usize) -> f32) -> Self {
        Self {
            all: word(0),
            earlier: word(1),
        }
    }
}
