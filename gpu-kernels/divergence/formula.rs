//! The three divergences, class by class. The logarithms that they are given have base 2.
//!
//! Each is a sum of terms that are not negative, and that vanish to second order where p is q. So an
//! error in a softmax's sum, which all classes share, does not swamp a small divergence.

use core::f32::consts::{LN_2, LOG2_E};
use rowfuse_device::math::{self, exp2, fma, log2_of_normal};
use rowfuse_rows::{Float, Vector};

/// Where `|ln(p / q)|` is below this, a term comes from its series.
const NEAR: f32 = 0.25;
/// Beyond this `log2(p / q)`, q adds nothing to the mixture, and the ratio is still finite.
const MOST_BITS: f32 = 60.0;
/// Beyond this one, q is 0 in f32. A gradient needs the ratio itself up to there.
const NORMAL_BITS: f32 = 126.0;
/// Below this, a power of two is 0 in f32. A bound keeps that from being multiplied by an infinity.
const LEAST_BITS: f32 = -200.0;

/// 0 is KL(p, q), and 1 is KL(q, p). Between them it is `beta KL(p, m) + (1 - beta) KL(q, m)`, with the
/// mixture `m = beta p + (1 - beta) q`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Formula {
    pub beta: f32,
}

pub(crate) struct Terms<T> {
    pub divergence: Vector<T>,
    /// Along ln q. Along a logit, it is this less q times the sum of these.
    pub slope: Vector<T>,
}

impl Formula {
    /// Whether the slopes add up to 0, and so are the gradient already.
    pub(crate) fn has_centred_slopes(self) -> bool {
        self.beta == 0.0
    }

    pub(crate) fn terms<T: Float>(self, log_q: Vector<T>, log_p: Vector<T>) -> Terms<T> {
        match self.beta {
            0.0 => Terms {
                divergence: log_p.zip(log_q, kl::<T>),
                slope: log_q.map(exp2) - log_p.map(exp2),
            },
            // Its slopes have `q - p` more, which adds nothing to their sum.
            1.0 => {
                let divergence = log_q.zip(log_p, kl::<T>);
                Terms {
                    divergence,
                    slope: divergence,
                }
            }
            _ => self.jensen_shannon(log_q, log_p),
        }
    }

    /// The gradient of the logits times `scale`, where the slopes add up to `sum`. It is NaN if that
    /// is infinite.
    pub(crate) fn gradient<T: Float>(
        self,
        log_q: Vector<T>,
        log_p: Vector<T>,
        sum: f32,
        scale: f32,
    ) -> Vector<T> {
        let level = fma(0.0, sum, -sum * scale);
        match self.beta {
            1.0 => log_q.zip(log_p, |log_q, log_p| {
                let q = exp2(log_q);
                q * fma(
                    if q > 0.0 { log_q - log_p } else { 0.0 },
                    LN_2 * scale,
                    level,
                )
            }),
            beta => log_q.zip(log_p, |log_q, log_p| {
                let mixture = fma(beta, exp2((log_p - log_q).min(NORMAL_BITS)), 1.0 - beta);
                exp2(log_q) * fma(log2_of_normal(mixture), (beta - 1.0) * LN_2 * scale, level)
            }),
        }
    }

    /// The slopes are `(1 - beta) q ln(q / m)`. All is in units of q, which saves a logarithm.
    fn jensen_shannon<T: Float>(self, log_q: Vector<T>, log_p: Vector<T>) -> Terms<T> {
        let (beta, log_q) = (self.beta, log_q.zip(log_p - MOST_BITS, f32::max));
        let log_ratio = (log_p - log_q).map(|it| it.max(LEAST_BITS));
        let of_teacher = log_ratio.map(exp2) * beta;
        let mixture = of_teacher + (1.0 - beta);
        let log_mixture = mixture.map(log2_of_normal);

        let far = of_teacher.mul_add(log_ratio, mixture.zip(log_mixture, |m, log| -m * log));
        let series = [
            (4.0 + beta * (-11.0 + beta * (14.0 - 6.0 * beta))) * (1.0 / 120.0),
            (3.0 + beta * (-4.0 + 2.0 * beta)) * (1.0 / 24.0),
            (2.0 - beta) * (1.0 / 6.0),
            0.5,
        ];
        let near = |x| near_zero::<T>(x, beta * (1.0 - beta) * LOG2_E, series);
        let terms = (log_ratio * LN_2).zip(far, |x, far| near(x).unwrap_or(far));
        let q = log_q.map(exp2) * LN_2;
        Terms {
            divergence: q * terms,
            slope: q * log_mixture * (beta - 1.0),
        }
    }
}

/// `a ln(a / b) - a + b`. A class for which a is 0 gives b, whatever the logarithms.
fn kl<T: Float>(log_a: f32, log_b: f32) -> f32 {
    let (a, b, log_ratio) = (exp2(log_a), exp2(log_b), (log_a - log_b) * LN_2);
    let far = if a > 0.0 { fma(a, log_ratio, b - a) } else { b };
    near_zero::<T>(log_ratio, a, [-1.0 / 120.0, 1.0 / 24.0, -1.0 / 6.0, 0.5]).unwrap_or(far)
}

/// `weight x² series(x)`, for a small x, at which a term's own formula cancels. That leaves an error of
/// about 1e-7, which is far below what the rounding of 16-bit logits adds, so they go without.
fn near_zero<T: Float>(x: f32, weight: f32, series: [f32; 4]) -> Option<f32> {
    (T::BYTES == 4 && x.abs() < NEAR).then_some(weight * x * x * math::polynomial(series, x))
}
