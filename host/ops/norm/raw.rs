//! The operands and settings of the norms.

use super::settings::{Norm, Rounding};
use crate::safe::declare;
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// `y = (s - mean) * rstd * (weight + weight_offset) + bias`, where `s` is `x + residual`, and
    /// RMSNorm has no mean. There are M rows of N columns.
    pub struct NormForward as it {
        required {
            /// RMSNorm or LayerNorm.
            norm: Norm;
            /// The input: f32, f16 or bf16.
            x: Matrix = Read(Rows, Element).leader().skipping_columns()
                .extent_if(it.row_indices.is_some(), Source)
                .in_place_if(it.row_indices.is_none());
            /// The output, in x's type or FP8. It may be `x` or `residual` itself.
            y: Matrix = Write(Rows, ElementOrFp8).in_place();
            /// Added to the mean square or the variance. Finite, and not negative.
            eps: f32;
        }
        optional {
            /// N factors, in x's type or f32.
            weight: Option<Array> = Read(PerColumn, ElementOrF32);
            /// Added to each weight in f32: Gemma needs 1. It has no effect without a weight.
            weight_offset: f32;
            /// N terms, in x's type or f32.
            bias: Option<Array> = Read(PerColumn, ElementOrF32);
            /// Where the result is rounded to x's type.
            rounding: Rounding;
            /// Added to x first, in x's type or f32. The norm sees the result rounded to the type of
            /// `sum`, or to x's if there is no `sum`.
            residual: Option<Matrix> = Read(Rows, ElementOrF32).in_place();
            /// Receives `x + residual`, in x's type or f32. It may be `residual` or `x` itself.
            sum: Option<Matrix> = Write(Rows, ElementOrF32).in_place();
            /// Receives LayerNorm's M means, in f32, which its backward needs.
            mean: Option<Array> = Write(PerRow, F32);
            /// Receives the M values of `1 / sqrt(mean square + eps)`, in f32, which the backward needs.
            rstd: Option<Array> = Write(PerRow, F32);
            /// M indices, i32 or i64: row `i` of every other operand goes with row `row_indices[i]` of
            /// `x`. An index that is out of range gives a row of NaN.
            row_indices: Option<Array> = Read(PerRow, Index).indexing(it.x.total_rows(), None);
            /// One f32: an FP8 `y` holds `y * scale`. An FP8 `y` needs this or dynamic scales.
            scale: Option<Array> = Read(One, F32);
            /// One f32 that receives `1 / scale`.
            scale_inv: Option<Array> = Write(One, F32);
            /// Receives M dynamic scales, `max(max |y| / largest FP8 value, 1e-20)`, in f32. An FP8 `y`
            /// holds each row divided by its own.
            row_scale_inv: Option<Array> = Write(PerRow, F32);
            /// One f32 that is raised to `max |y|`, before scaling and without NaN. Only for an FP8 `y`.
            amax: Option<Array> = Update(One, F32);
            /// Receives the bytes of an FP8 `y` as N rows of M columns.
            transposed: Option<Matrix> = Write(Transposed, Fp8);
            /// Receives a dynamic scale for each block of 128 columns, `max(max |y|, 1e-4) / largest FP8 value`,
            /// in f32. An FP8 `y` holds each block divided by its own. N is a multiple of 128. The scales are
            /// column-major: for each block those of the M rows, and then ones up to a multiple of 4.
            block_scale_inv: Option<Array> = Write(List, F32);
            /// Rounds each of those up to a power of two.
            power_of_two: bool;
        }
    }
}

declare! {
    /// The gradients of [`NormForward`].
    pub struct NormBackward as it {
        required {
            /// RMSNorm or LayerNorm.
            norm: Norm;
            /// What the forward normalised, which is its `sum` if it had a residual. In dy's type or f32.
            x: Matrix = Read(Rows, ElementOrF32).in_place();
            /// The gradient of y: f32, f16 or bf16.
            dy: Matrix = Read(Rows, Element).leader().in_place();
            /// The forward's `rstd`.
            rstd: Array = Read(PerRow, F32);
            /// Receives the gradient of x, which is also the residual's, in dy's type or f32. It may be
            /// `dy`, `x` or `dsum` itself.
            dx: Matrix = Write(Rows, ElementOrF32).in_place();
        }
        optional {
            /// The forward's `mean`, which LayerNorm must have.
            mean: Option<Array> = Read(PerRow, F32);
            /// The forward's weight, in dy's type or f32.
            weight: Option<Array> = Read(PerColumn, ElementOrF32);
            /// The forward's weight offset.
            weight_offset: f32;
            /// The forward's rounding.
            rounding: Rounding;
            /// The gradient of the forward's `sum`, which is added into `dx`. In dy's type or f32.
            dsum: Option<Matrix> = Read(Rows, ElementOrF32).in_place();
            /// Receives `dx` once more, in dy's type: with an f32 residual, that is the gradient of x.
            rounded_dx: Option<Matrix> = Write(Rows, Element);
            /// Receives the weight's gradient, in dy's type or f32.
            dweight: Option<Array> = Write(PerColumn, ElementOrF32);
            /// Receives the bias's gradient, in dy's type or f32.
            dbias: Option<Array> = Write(PerColumn, ElementOrF32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}
