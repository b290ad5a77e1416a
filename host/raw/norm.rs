//! The arguments of RMSNorm and LayerNorm. There are M rows of N columns.

use super::{Array, Matrix};
use crate::{LaunchOptions, Norm, Rounding};

/// `y = (s - mean) * rstd * (weight + weight_offset) + bias`, where `s` is `x + residual`, and
/// RMSNorm has no mean.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NormForward {
    /// RMSNorm or LayerNorm.
    pub norm: Norm,
    /// The input: f32, f16 or bf16.
    pub x: Matrix,
    /// The output, in x's type or FP8. It may be `x` or `residual` itself.
    pub y: Matrix,
    /// Added to the mean square or the variance. Finite, and not negative.
    pub eps: f32,
    /// N factors, in x's type or f32.
    pub weight: Option<Array>,
    /// Added to each weight in f32. It has no effect without a weight.
    pub weight_offset: f32,
    /// N terms, in x's type or f32.
    pub bias: Option<Array>,
    /// Where to round.
    pub rounding: Rounding,
    /// Added to x first, in x's type or f32. The norm sees the result rounded to the type of `sum`,
    /// or to x's if there is no `sum`.
    pub residual: Option<Matrix>,
    /// Receives `x + residual`, in x's type or f32. It may be `residual` or `x` itself.
    pub sum: Option<Matrix>,
    /// Receives LayerNorm's M means, in f32.
    pub mean: Option<Array>,
    /// Receives the M values of `1 / sqrt(mean square + eps)`, in f32.
    pub rstd: Option<Array>,
    /// M indices, i32 or i64: row `i` of every other operand goes with row `row_indices[i]` of `x`.
    /// An index that is out of range gives a row of NaN.
    pub row_indices: Option<Array>,
    /// One f32: an FP8 `y` holds `y * scale`. An FP8 `y` needs either this or `row_scale_inv`.
    pub scale: Option<Array>,
    /// One f32 that receives `1 / scale`.
    pub scale_inv: Option<Array>,
    /// Receives M dynamic scales, `max(max |y| / largest FP8 value, 1e-20)`, in f32. An FP8 `y`
    /// holds each row divided by its own.
    pub row_scale_inv: Option<Array>,
    /// One f32 that is raised to `max |y|`, before scaling and without NaN. Only for an FP8 `y`.
    pub amax: Option<Array>,
    /// Receives the bytes of an FP8 `y` as N rows of M columns.
    pub transposed: Option<Matrix>,
    /// How to use the GPU.
    pub options: LaunchOptions,
}

impl NormForward {
    /// A norm with no weight, bias or further output.
    #[inline]
    pub fn new(norm: Norm, x: Matrix, y: Matrix, eps: f32) -> Self {
        Self {
            norm,
            x,
            y,
            eps,
            weight: None,
            weight_offset: 0.0,
            bias: None,
            rounding: Rounding::Single,
            residual: None,
            sum: None,
            mean: None,
            rstd: None,
            row_indices: None,
            scale: None,
            scale_inv: None,
            row_scale_inv: None,
            amax: None,
            transposed: None,
            options: LaunchOptions::default(),
        }
    }
}

/// The gradients of [`NormForward`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NormBackward {
    /// RMSNorm or LayerNorm.
    pub norm: Norm,
    /// What the forward normalised, which is its `sum` if it had a residual. In dy's type or f32.
    pub x: Matrix,
    /// The gradient of y: f32, f16 or bf16.
    pub dy: Matrix,
    /// The forward's `rstd`.
    pub rstd: Array,
    /// Receives the gradient of x, which is also the residual's, in dy's type or f32. It may be
    /// `dy`, `x` or `dsum` itself.
    pub dx: Matrix,
    /// The forward's `mean`, which LayerNorm must have.
    pub mean: Option<Array>,
    /// The forward's weight, in dy's type or f32.
    pub weight: Option<Array>,
    /// The forward's weight offset.
    pub weight_offset: f32,
    /// The forward's rounding.
    pub rounding: Rounding,
    /// The gradient of the forward's `sum`, which is added into `dx`. In dy's type or f32.
    pub dsum: Option<Matrix>,
    /// Receives the weight's gradient, in dy's type or f32.
    pub dweight: Option<Array>,
    /// Receives the bias's gradient, in dy's type or f32.
    pub dbias: Option<Array>,
    /// [`workspace_bytes`](super::Operation::workspace_bytes) of memory, aligned to 4 bytes.
    pub workspace: Option<Array>,
    /// How to use the GPU.
    pub options: LaunchOptions,
}

impl NormBackward {
    /// The gradient of x alone, for a norm with no weight.
    #[inline]
    pub fn new(norm: Norm, x: Matrix, dy: Matrix, rstd: Array, dx: Matrix) -> Self {
        Self {
            norm,
            x,
            dy,
            rstd,
            dx,
            mean: None,
            weight: None,
            weight_offset: 0.0,
            rounding: Rounding::Single,
            dsum: None,
            dweight: None,
            dbias: None,
            workspace: None,
            options: LaunchOptions::default(),
        }
    }
}
