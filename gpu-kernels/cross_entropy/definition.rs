//! The formulas of the loss and its gradient, with every option.

use rowfuse_device::math;
use rowfuse_rows::{
    Domain, Float, Held, Indices, PerColumn, Scalars, Span, Vector,
    softmax::{Softmax, exp},
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Definition {
    pub targets: Indices,
    pub class_weights: PerColumn,
    /// What `totals::count` found. The first is absent unless the loss is a mean, and the second
    /// unless it is smoothed over weighted classes.
    pub denominator: Scalars,
    pub class_weight_sum: Scalars,
    pub ignore_index: i64,
    pub smoothing: f32,
    pub z_loss: f32,
    /// 0 for none.
    pub softcap: f32,
}

#[derive(Clone, Copy)]
pub enum Target {
    Class { index: u32, weight: f32 },
    Ignored,
    OutOfRange,
}

impl Definition {
    /// What a value of `targets` means. A row that does not exist has none, and counts as ignored.
    pub fn target<T: Float>(&self, domain: &Domain, index: Option<i64>) -> Target {
        match index.filter(|index| *index != self.ignore_index) {
            None => Target::Ignored,
            Some(index) if index as u64 >= domain.columns().into() => Target::OutOfRange,
            Some(index) => {
                let weight = self.class_weights.line().get::<T>(domain, index as u32);
                Target::Class {
                    index: index as u32,
                    weight: weight.unwrap_or(1.0),
                }
            }
        }
    }

    /// A span of logits after the softcap.
    pub fn capped<T: Float>(&self, logits: &Held, span: Span<T>) -> Vector<T> {
        let logits = logits.read(span);
        if self.softcap == 0.0 {
            return logits;
        }
        (logits * self.inverse_cap()).map(tanh) * self.softcap
    }

    /// The weights of a span's classes, and 0 outside the row.
    pub fn weights<T: Float>(&self, span: Span<T>) -> Vector<T> {
        let weights = match self.class_weights.is_present() {
            true => self.class_weights.line().load(span),
            false => Vector::splat(1.0),
        };
        span.masked(weights, 0.0)
    }

    /// The loss of a valid row. `logit` is the target's, and `spread` is the weighted sum of
    /// `logit - max` over all classes.
    pub fn loss(
        &self,
        domain: &Domain,
        softmax: Softmax,
        weight: f32,
        logit: f32,
        spread: f32,
    ) -> f32 {
        let log_sum = softmax.log_sum();
        let mut loss = weight * (softmax.max - logit + log_sum);
        if self.smoothing != 0.0 {
            let uniform = (self.weight_sum(domain) * log_sum - spread) / domain.columns() as f32;
            loss = (1.0 - self.smoothing) * loss + self.smoothing * uniform;
        }
        if self.z_loss != 0.0 {
            loss += self.z_loss * (softmax.max + log_sum) * (softmax.max + log_sum);
        }
        loss
    }

    /// The gradient of a row's loss times `scale`, as a function of the capped logits.
    pub fn gradient<T: Float>(
        &self,
        domain: &Domain,
        softmax: Softmax,
        target: Target,
        scale: f32,
    ) -> impl Fn(Span<T>, Vector<T>) -> Vector<T> + use<'_, T> {
        let (class, weight) = match target {
            Target::Class { index, weight } => (index, weight),
            _ => (0, f32::NAN),
        };
        let on_target = (1.0 - self.smoothing) * weight;
        let on_each = self.smoothing / domain.columns() as f32;
        let mut on_softmax = on_target;
        if self.smoothing != 0.0 {
            on_softmax += on_each * self.weight_sum(domain);
        }
        if self.z_loss != 0.0 {
            on_softmax += 2.0 * self.z_loss * (softmax.max + softmax.log_sum());
        }
        let on_unnormalized = scale * on_softmax / softmax.sum;

        move |span, logits| {
            if let Target::Ignored = target {
                return Vector::splat(0.0);
            }
            let mut gradient = softmax.unnormalized(logits) * on_unnormalized;
            if span.contains(class) {
                gradient = gradient - span.only(class, Vector::splat(scale * on_target));
            }
            if self.smoothing != 0.0 {
                gradient = gradient - self.weights(span) * (scale * on_each);
            }
            if self.softcap != 0.0 {
                let tanh = logits * self.inverse_cap();
                gradient = gradient * tanh.map(|tanh| math::fma(-tanh, tanh, 1.0));
            }
            gradient
        }
    }

    fn weight_sum(&self, domain: &Domain) -> f32 {
        self.class_weight_sum
            .get_single()
            .unwrap_or(domain.columns() as f32)
    }

    fn inverse_cap(&self) -> f32 {
        1.0 / self.softcap
    }
}

/// The GPU's own tanh has only 11 good bits, and the cap multiplies its error.
fn tanh(x: f32) -> f32 {
    let far = math::fma(-2.0, math::reciprocal(exp(2.0 * x) + 1.0), 1.0);
    // Near 0 that subtraction cancels, and the Taylor series is exact to f32.
    let series = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let near = series
        .into_iter()
        .reduce(|sum, term| math::fma(sum, x * x, term));
    if x.abs() < 0.3 {
        x * near.unwrap_or(1.0)
    } else {
        far
    }
}
