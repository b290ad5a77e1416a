//! The scales of an FP8 output. The output itself is `y * scale` or `y / row_scale_inv`.

use super::Approx;
use crate::DType;

const SMALLEST_ROW_SCALE_INV: f64 = 1e-20_f32 as f64;

/// The largest finite value of an FP8 type.
pub fn fp8_max(dtype: DType) -> f64 {
    super::round(dtype, f32::MAX.into())
}

/// The greater of `previous` and every `|y|` that is not NaN.
pub fn amax(previous: Approx, y: &[Approx]) -> Approx {
    let (mut low, mut high) = (0.0_f64, 0.0_f64);
    for term in y.iter().chain([&previous]) {
        low = low.max(term.value.abs() - term.error);
        high = high.max(term.value.abs() + term.error);
    }
    Approx::between(low, high)
}

/// The dynamic scale of the row `y`.
pub fn row_scale_inv(dtype: DType, y: &[Approx]) -> Approx {
    let unbounded = amax(Approx::exact(0.0), y) / fp8_max(dtype);
    amax(Approx::exact(SMALLEST_ROW_SCALE_INV), &[unbounded])
}
