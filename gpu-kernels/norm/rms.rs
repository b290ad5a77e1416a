//! RMSNorm: `x / sqrt(mean(x^2) + eps)`.

use super::{Norm, Projection, Statistics};
use crate::{
    device::math::rsqrt,
    element::Float,
    reduce::Sum,
    row::{Span, Spans, Team},
    vector::Vector,
};

pub struct Rms;

impl Norm for Rms {
    const CENTRED: bool = false;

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
            rstd: rsqrt(squares / team.columns() + eps),
        }
    }

    /// Scaling a row changes nothing, so the gradient's part along the row is cancelled.
    fn cancelled<T: Float>(
        team: &Team,
        spans: Spans<T>,
        terms: impl Fn(Span<T>) -> (Vector<T>, Vector<T>),
    ) -> Projection {
        let Sum([along_row]) = team.reduce(spans, |span| {
            let (normalized, gradient) = terms(span);
            Sum([gradient.dot(normalized)])
        });
        Projection {
            slope: along_row / team.columns(),
            level: 0.0,
        }
    }
}
