//! RMSNorm and LayerNorm. They differ in two formulas, which `rms` and `layer` hold; the kernels
//! around those are the same.

mod adapters;
pub mod backward;
pub mod column_sums;
pub mod entries;
mod forms;
pub mod forward;
mod layer;
mod rms;

pub(crate) use forms::NO_OFFSET;
pub use layer::Layer;
pub use rms::Rms;

use rowfuse_rows::{Float, Held, Span, Spans, Team, Vector, reduce::Combine};

pub trait Norm {
    /// Whether the mean is subtracted.
    const CENTRED: bool;
    /// The sums over a row that its backward needs.
    type Moments: Combine;

    /// Measures a row. Lanes outside it are 0 in `x`.
    fn statistics<T: Float>(
        team: &Team,
        spans: Spans<T>,
        x: impl Fn(Span<T>) -> Vector<T>,
        eps: f32,
    ) -> Statistics;

    /// What a span adds to the row's moments. The gradient is 0 outside the row.
    fn moments<T: Float>(normalized: Vector<T>, gradient: Vector<T>) -> Self::Moments;

    /// The part of the gradient that normalising cancels, as a function of the normalised row.
    fn cancelled(team: &Team, moments: Self::Moments) -> Projection;
}

#[derive(Clone, Copy)]
pub struct Statistics {
    pub mean: f32,
    pub rstd: f32,
}

impl Statistics {
    pub fn normalize<T: Float>(self, x: Vector<T>) -> Vector<T> {
        (x - self.mean) * self.rstd
    }
}

/// `normalized * slope + level`.
#[derive(Clone, Copy)]
pub struct Projection {
    pub slope: f32,
    pub level: f32,
}

impl Projection {
    /// The gradient of x, from that of the normalised row.
    pub fn dx<T: Float>(self, normalized: Vector<T>, gradient: Vector<T>, rstd: f32) -> Vector<T> {
        normalized.mul_add(Vector::splat(-self.slope), gradient - self.level) * rstd
    }
}

/// Where the forward rounds to the element type.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Rounding {
    Single,
    Llama,
}

impl Rounding {
    /// What the weight is multiplied with.
    pub fn before_weight<T: Float>(self, normalized: Vector<T>) -> Vector<T> {
        match self {
            Self::Single => normalized,
            Self::Llama => normalized.rounded(),
        }
    }
}

/// How a weight is applied.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Weighting {
    pub offset: f32,
    pub rounding: Rounding,
}

impl Weighting {
    pub fn rounded<T: Float>(self, normalized: Vector<T>) -> Vector<T> {
        self.rounding.before_weight(normalized)
    }

    /// It is 1 where there is no weight.
    #[inline(always)]
    pub fn factor<T: Float>(self, weight: &Held, span: Span<T>) -> Vector<T> {
        match weight.is_present() {
            true => weight.read(span) + self.offset,
            false => Vector::splat(1.0),
        }
    }
}
