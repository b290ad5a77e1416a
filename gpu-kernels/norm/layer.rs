//! LayerNorm: `(x - mean(x)) / sqrt(variance(x) + eps)`.

use super::{Norm, Projection, Statistics};
use rowfuse_device::math::rsqrt;
use rowfuse_rows::{Float, Span, Spans, Team, Vector, reduce::Sum};

pub struct Layer;

impl Norm for Layer {
    const CENTRED: bool = true;
    type Moments = Sum<2>;

    /// Two passes, because `mean(x^2) - mean(x)^2` loses everything when the mean is large. The
    /// second also measures the first one's rounding error, so a constant row comes out as 0.
    fn statistics<T: Float>(
        team: &Team,
        spans: Spans<T>,
        x: impl Fn(Span<T>) -> Vector<T>,
        eps: f32,
    ) -> Statistics {
        let Sum([sum]) = team.reduce(spans, |span| Sum([x(span).sum()]));
        let estimate = team.mean(sum);
        let Sum(sums) = team.reduce(spans, |span| {
            let deviation = x(span) - estimate;
            Sum([span.sum_of(deviation), span.dot_of(deviation, deviation)])
        });
        let [error, mean_square] = sums.map(|sum| team.mean(sum));
        let variance = mean_square - error * error;
        // Not `max`, which would hide a NaN.
        let variance = if variance < 0.0 { 0.0 } else { variance };
        Statistics {
            mean: estimate + error,
            rstd: rsqrt(variance + eps),
        }
    }

    /// Shifting a row changes nothing either, so the gradient's mean is cancelled too.
    fn moments<T: Float>(normalized: Vector<T>, gradient: Vector<T>) -> Sum<2> {
        Sum([gradient.dot(normalized), gradient.sum()])
    }

    fn cancelled(team: &Team, Sum(sums): Sum<2>) -> Projection {
        let [slope, level] = sums.map(|sum| team.mean(sum));
        Projection { slope, level }
    }
}
