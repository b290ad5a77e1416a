//! What one pass finds out about a row.

use super::LEAST_LOG;
use rowfuse_rows::{
    Float, Span, Vector,
    reduce::Combine,
    softmax::{Picked, exp},
};

/// A softmax, and the sum of `term * ln(term)` over its terms.
#[derive(Clone, Copy)]
pub struct Distribution {
    pub softmax: Picked,
    moment: f32,
}

impl Distribution {
    /// Takes in a span whose largest score is `max`.
    pub fn include<T: Float>(self, span: Span<T>, class: u32, scores: Vector<T>, max: f32) -> Self {
        let Self { softmax, moment } = self.under(self.softmax.max.max(max));
        let logs = scores - softmax.max;
        let terms = logs.map(exp);
        Self {
            softmax: softmax.add(span, class, terms),
            moment: moment + span.sum_of(terms * logs.map(|log| log.max(LEAST_LOG))),
        }
    }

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
