//! The formulas of the loss and its gradient, with every option.

use super::Classes;
use rowfuse_rows::{
    Domain, Float, Indices, Number, PerColumn, Scalars, Softcap, Source, Span, Vector,
    softmax::Picked,
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Definition {
    pub targets: Indices,
    pub classes: Classes,
    pub class_weights: PerColumn,
    /// The caller's divisor, or for a mean what `totals::count` found.
    pub denominator: Number,
    /// From `totals::count`, or for a shard the caller's. It is absent unless the loss is smoothed over weighted classes.
    pub class_weight_sum: Scalars,
    pub ignore_index: i64,
    pub smoothing: f32,
    pub z_loss: f32,
    pub softcap: Softcap,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// `index` is its column.
    Class {
        index: u32,
        weight: f32,
    },
    Ignored,
    OutOfRange,
}

impl Target {
    /// Its column, or else one that no row has.
    pub fn column(self) -> u32 {
        match self {
            Self::Class { index, .. } => index,
            _ => u32::MAX,
        }
    }
}

/// The gradient of the capped logits is `on_term` times their terms of the softmax, or at the target
/// `at_target`, plus `on_weight` times their classes' weights.
#[derive(Clone, Copy)]
pub struct Slopes {
    pub on_term: f32,
    pub on_weight: f32,
    pub at_target: f32,
}

impl Definition {
    /// What a value of `targets` means. A row that does not exist has none, and counts as ignored.
    pub fn target<T: Float>(&self, domain: &Domain, index: Option<i64>) -> Target {
        let class = index.filter(|index| *index != self.ignore_index);
        match class.map(|class| self.classes.column_of(class)) {
            None => Target::Ignored,
            Some(None) => Target::OutOfRange,
            Some(Some(index)) => {
                let weight = self.class_weights.line().get::<T>(domain, index);
                Target::Class {
                    index,
                    weight: weight.unwrap_or(1.0),
                }
            }
        }
    }

    /// The weighted sum of a span's values.
    pub fn weighted_sum<T: Float>(&self, span: Span<T>, values: Vector<T>) -> f32 {
        match self.class_weights.line() {
            weights if weights.is_present() => span.sum_of(values * weights.load(span)),
            _ => span.sum_of(values),
        }
    }

    /// The loss of a valid row. `logit` is the target's, and `spread` is the weighted sum of
    /// `logit - max` over all classes.
    pub fn loss(&self, softmax: Picked, weight: f32, logit: f32, spread: f32) -> f32 {
        let log_sum = softmax.log_sum();
        let mut loss = weight * (softmax.max - logit + log_sum);
        if self.smoothing != 0.0 {
            let uniform = (self.weight_sum() * log_sum - spread) / self.classes.count as f32;
            loss = (1.0 - self.smoothing) * loss + self.smoothing * uniform;
        }
        if self.z_loss != 0.0 {
            loss += self.z_loss * (softmax.max + log_sum) * (softmax.max + log_sum);
        }
        loss
    }

    /// What the gradient of a row's loss times `scale` is made of. It is NaN unless the target is a class.
    pub fn slopes(&self, softmax: Picked, target: Target, scale: f32) -> Slopes {
        let on_target = match target {
            Target::Class { weight, .. } => (1.0 - self.smoothing) * weight,
            _ => f32::NAN,
        };
        let (mut on_each, mut on_lse) = (0.0, 0.0);
        if self.smoothing != 0.0 {
            on_each = self.smoothing / self.classes.count as f32;
            on_lse = on_each * self.weight_sum();
        }
        if self.z_loss != 0.0 {
            on_lse += 2.0 * self.z_loss * (softmax.max + softmax.log_sum());
        }
        let on_term = scale / softmax.sum();
        Slopes {
            on_term: on_term * (on_target + on_lse),
            on_weight: -scale * on_each,
            // Not as its probability minus 1, which would cancel in a confident row.
            at_target: on_term * (on_lse * softmax.own - on_target * softmax.others),
        }
    }

    /// What smoothing adds to the gradient of a span's capped logits.
    pub fn level<T: Float>(&self, span: Span<T>, on_weight: f32) -> Vector<T> {
        match self.class_weights.line() {
            weights if weights.is_present() => weights.load(span) * on_weight,
            _ => Vector::splat(on_weight),
        }
    }

    fn weight_sum(&self) -> f32 {
        self.class_weight_sum
            .get_single()
            .unwrap_or(self.classes.count as f32)
    }
}
