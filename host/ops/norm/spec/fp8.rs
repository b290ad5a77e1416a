//! The scales of an FP8 output. The output itself is `y * scale` or `y / row_scale_inv`.

use crate::{
    DType,
    spec::{
        Case,
        reference::{Approx, round},
    },
};

const SMALLEST_ROW_SCALE_INV: f64 = 1e-20_f32 as f64;

/// The ways in which a forward's y may be FP8.
pub trait Quantizing {
    /// With one scale, as TransformerEngine has it.
    fn quantized(self, fp8: DType) -> Self;
    /// With a scale for each row.
    fn quantized_by_row(self, fp8: DType) -> Self;
}

impl Quantizing for Case {
    fn quantized(self, fp8: DType) -> Self {
        self.typed("y", fp8).with(&["scale", "scale_inv", "amax"])
    }

    fn quantized_by_row(self, fp8: DType) -> Self {
        self.typed("y", fp8).with(&["row_scale_inv"])
    }
}

/// The largest finite value of an FP8 type.
fn fp8_max(dtype: DType) -> f64 {
    round(dtype, f32::MAX.into())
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
