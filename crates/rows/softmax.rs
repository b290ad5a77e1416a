//! The online softmax: a running maximum, and the sum of exponentials relative to it.

use crate::{element::Float, reduce::Combine, vector::Vector};
use core::f32::consts::{LN_2, LOG2_E};
use rowfuse_device::math;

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

pub fn exp(value: f32) -> f32 {
    math::exp2(value * LOG2_E)
}
