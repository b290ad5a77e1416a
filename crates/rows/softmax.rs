//! The online softmax: a running maximum, and the sum of exponentials relative to it.

use crate::{
    Span,
    element::Float,
    reduce::{Combine, Max, Sum},
    vector::Vector,
};
use core::f32::consts::{LN_2, LOG2_E};
use rowfuse_device::{hint::rarely, math};

#[derive(Clone, Copy)]
pub struct Softmax {
    pub max: f32,
    /// Of `exp(value - max)`.
    pub sum: f32,
}

impl Softmax {
    /// Takes in more values. Minus infinity counts for nothing.
    pub fn include<T: Float>(self, values: Vector<T>) -> Self {
        let max = self.max.max(values.max());
        let added = (values - max).map(exp).sum();
        Self {
            max,
            sum: math::fma(self.sum, exp(self.max - max), added),
        }
    }

    /// `lse - max`. Leaving the maximum out keeps the digits of a small loss on large logits.
    pub fn log_sum(self) -> f32 {
        math::log2(self.sum) * LN_2
    }

    /// The probabilities of `values`, times `self.sum`.
    pub fn unnormalized<T: Float>(self, values: Vector<T>) -> Vector<T> {
        (values - self.max).map(exp)
    }
}

impl Combine for Softmax {
    /// The maximum is finite, or a stretch of masked values would give `exp(-inf + inf)`.
    const IDENTITY: Self = Self {
        max: f32::MIN,
        sum: 0.0,
    };
    const WORDS: usize = 2;

    fn combine(self, other: Self) -> Self {
        let max = self.max.max(other.max);
        Self {
            max,
            sum: self.sum * exp(self.max - max) + other.sum * exp(other.max - max),
        }
    }

    fn word(self, index: usize) -> f32 {
        [self.max, self.sum][index]
    }

    fn from_words(word: impl Fn(usize) -> f32) -> Self {
        Self {
            max: word(0),
            sum: word(1),
        }
    }
}

/// A softmax that keeps one column's term apart, so that a probability near 1 keeps the digits of
/// what it lacks.
#[derive(Clone, Copy)]
pub struct Picked {
    pub max: f32,
    /// `exp(value - max)` of that column, and its sum over all others.
    pub own: f32,
    pub others: f32,
}

impl Picked {
    /// Takes in a span. Lanes outside the row count for nothing, and `column` may be outside too.
    pub fn include<T: Float>(self, span: Span<T>, column: u32, values: Vector<T>) -> Self {
        let raised = self.under(self.max.max(span.max_of(values)));
        raised.add(span, column, raised.unnormalized(values))
    }

    /// Takes in terms that are relative to the present maximum.
    pub fn add<T: Float>(mut self, span: Span<T>, column: u32, terms: Vector<T>) -> Self {
        let mut others = span.sum_of(terms);
        if span.contains(column) {
            rarely();
            self.own = span.only(column, terms).sum();
            others = span.sum_of(span.choose(column, Vector::splat(0.0), terms));
        }
        self.others += others;
        self
    }

    /// As [`add`](Self::add) with no branch, since it passes over the span that has `column`.
    pub fn add_elsewhere<T: Float>(mut self, span: Span<T>, column: u32, terms: Vector<T>) -> Self {
        self.others += span.without(column).sum_of(terms);
        self
    }

    /// The same sums, relative to a maximum that is no less.
    pub fn under(self, max: f32) -> Self {
        let factor = exp(self.max - max);
        Self {
            max,
            own: self.own * factor,
            others: self.others * factor,
        }
    }

    pub fn sum(self) -> f32 {
        self.own + self.others
    }

    /// `lse - max`.
    pub fn log_sum(self) -> f32 {
        ln_1p(self.own - 1.0 + self.others)
    }

    /// The probabilities of `values`, times [`sum`](Self::sum).
    pub fn unnormalized<T: Float>(self, values: Vector<T>) -> Vector<T> {
        (values - self.max).map(exp)
    }
}

impl Combine for Picked {
    const IDENTITY: Self = Self {
        max: f32::MIN,
        own: 0.0,
        others: 0.0,
    };
    const WORDS: usize = 3;

    fn combine(self, other: Self) -> Self {
        let max = self.max.max(other.max);
        let (one, other) = (self.under(max), other.under(max));
        Self {
            max,
            own: one.own + other.own,
            others: one.others + other.others,
        }
    }

    /// The maximum first, so that each lane needs only one exponential.
    fn over_lanes(self, width: u32) -> Self {
        let Self { max, own, others } = self.under(Max(self.max).over_lanes(width).0);
        let Sum([own, others]) = Sum([own, others]).over_lanes(width);
        Self { max, own, others }
    }

    fn word(self, index: usize) -> f32 {
        [self.max, self.own, self.others][index]
    }

    fn from_words(word: impl Fn(usize) -> f32) -> Self {
        Self {
            max: word(0),
            own: word(1),
            others: word(2),
        }
    }
}

/// `ln(1 + value)`. Near 1 the hardware's logarithm has an absolute error, so there it is a series.
pub fn ln_1p(value: f32) -> f32 {
    let ratio = value * math::reciprocal(2.0 + value);
    match value.abs() < 0.25 {
        true => 2.0 * ratio * math::polynomial([1.0 / 7.0, 0.2, 1.0 / 3.0, 1.0], ratio * ratio),
        false => math::log2(1.0 + value) * LN_2,
    }
}

pub fn exp(value: f32) -> f32 {
    math::exp2(value * LOG2_E)
}
