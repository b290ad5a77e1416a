//! RMSNorm: `x / sqrt(mean(x^2) + eps)`.

use super::{Norm, Projection, Statistics};
use rowfuse_device::math::rsqrt;
use rowfuse_rows::{Float, Span, Spans, Team, Vector, reduce::Sum};

pub struct Rms;

impl Norm for Rms {
    const CENTRED: bool = false;
    type Moments = Sum<1>;

    fn statistics<T: Float>(
        team: &Team,
        spans: Spans<T>,
        x: impl Fn(Span<T>) -> Vector<T>,
        eps: f32,
    ) -> Statistics {
        let Sum([squares]) = team.reduce(spans, |span| {
            let x = x(span);
            Sum([x.dot(x)])
        });
        Statistics {
            mean: 0.0,
            rstd: rsqrt(team.mean(squares) + eps),
        }
    }

    /// Scaling a row changes nothing, so the gradient's part along the row is cancelled.
    fn moments<T: Float>(normalized: Vector<T>, gradient: Vector<T>) -> Sum<1> {
        Sum([gradient.dot(normalized)])
    }

    fn cancelled(team: &Team, Sum([along_row]): Sum<1>) -> Projection {
        Projection {
            slope: team.mean(along_row),
            level: 0.0,
        }
    }
}
