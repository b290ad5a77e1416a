//! From logits to log-probabilities, for the student and the teacher at once.

use core::f32::consts::LOG2_E;
use rowfuse_device::math::{exp2, fma, log2};
use rowfuse_rows::{
    Float, Span, Vector,
    reduce::{Combine, Sum},
};

/// An online softmax whose maximum is that of the logits, so that one product serves for the
/// temperature and for the change of base.
#[derive(Clone, Copy)]
pub struct Softmax {
    pub max: f32,
    pub sum: f32,
    bits_per_logit: f32,
}

impl Softmax {
    pub fn new(inverse_temperature: f32) -> Self {
        Self {
            // It is finite, or a stretch of masked logits would give `exp(-inf + inf)`.
            max: f32::MIN,
            sum: 0.0,
            bits_per_logit: inverse_temperature * LOG2_E,
        }
    }

    pub fn include<T: Float>(self, span: Span<T>, logits: Vector<T>) -> Self {
        let mut raised = self.under(self.max.max(span.max_of(logits)));
        raised.sum += span.sum_of(logits.map(|logit| raised.term(logit)));
        raised
    }

    #[inline(always)]
    pub fn with<const N: usize>(self, logits: [f32; N]) -> Self {
        let mut raised = self.under(logits.iter().copied().fold(self.max, f32::max));
        raised.sum += logits.iter().map(|&it| raised.term(it)).sum::<f32>();
        raised
    }

    /// With the logits of another such maximum and sum.
    pub fn with_part(self, [max, sum]: [f32; 2]) -> Self {
        let mut raised = self.under(self.max.max(max));
        raised.sum += sum * raised.term(max);
        raised
    }

    /// Those of the whole row, from each thread's. Maxima and then sums take half the instructions of
    /// one reduction that rescales at every step.
    #[inline(always)]
    pub fn merged(
        own: [Self; 2],
        largest: impl Fn(Maxima) -> Maxima,
        total: impl Fn(Sum<2>) -> Sum<2>,
    ) -> [Self; 2] {
        let Maxima(maxima) = largest(Maxima(own.map(|it| it.max)));
        let own = [0, 1].map(|side| own[side].under(maxima[side]));
        let Sum(sums) = total(Sum(own.map(|it| it.sum)));
        [0, 1].map(|side| Self {
            sum: sums[side],
            ..own[side]
        })
    }

    /// It is not finite if the row has a NaN, an infinity, or only minus infinities.
    pub fn log_sum(self) -> f32 {
        log2(self.sum)
    }

    /// The log-probabilities of `logits`, to base 2.
    pub fn logs<T: Float>(self, logits: Vector<T>) -> Vector<T> {
        (logits - self.max).map(|it| fma(it, self.bits_per_logit, -self.log_sum()))
    }

    /// The same sum, relative to a maximum that is no less.
    pub fn under(self, max: f32) -> Self {
        let raised = Self { max, ..self };
        Self {
            sum: self.sum * raised.term(self.max),
            ..raised
        }
    }

    fn term(self, logit: f32) -> f32 {
        exp2((logit - self.max) * self.bits_per_logit)
    }
}

#[derive(Clone, Copy)]
pub struct Maxima([f32; 2]);

impl Combine for Maxima {
    const IDENTITY: Self = Self([f32::MIN; 2]);
    const WORDS: usize = 2;

    fn combine(self, other: Self) -> Self {
        Self::from_words(|index| self.0[index].max(other.0[index]))
    }

    fn word(self, index: usize) -> f32 {
        self.0[index]
    }

    fn from_words(word: impl Fn(usize) -> f32) -> Self {
        Self([word(0), word(1)])
    }
}
