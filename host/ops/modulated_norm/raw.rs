//! The operands of the modulated norms.

use crate::{Norm, Rounding, safe::declare};
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// `y = norm(x) * (1 + scale) + shift`, as in diffusion transformers. There are M rows of N columns,
    /// in K samples of M / K neighbouring rows. With K = M, each row has a modulation of its own.
    pub struct ModulatedNorm as it {
        required {
            /// RMSNorm or LayerNorm.
            norm: Norm;
            /// The input: f32, f16 or bf16.
            x: Matrix = Read(Rows, Element).leader().in_place();
            /// K rows of N, in x's type or f32.
            scale: Matrix = Read(Table, ElementOrF32);
            /// The output, in x's type. It may be `x` itself.
            y: Matrix = Write(Rows, Element).in_place();
            /// Added to the mean square or the variance. Finite, and not negative.
            eps: f32;
        }
        optional {
            /// K rows of N, in x's type or f32.
            shift: Option<Matrix> = Read(Table, ElementOrF32);
            /// The norm's own N factors, in x's type or f32.
            weight: Option<Array> = Read(PerColumn, ElementOrF32);
            /// Added to each weight in f32.
            weight_offset: f32;
            /// The norm's own N terms, in x's type or f32.
            bias: Option<Array> = Read(PerColumn, ElementOrF32);
            /// Whether the normalised row is also rounded to x's type before the weight.
            rounding: Rounding;
            /// Receives LayerNorm's M means, in f32, which its backward needs.
            mean: Option<Array> = Write(PerRow, F32);
            /// Receives M values in f32, which the backward needs.
            rstd: Option<Array> = Write(PerRow, F32);
        }
    }
}

declare! {
    /// The gradients of [`ModulatedNorm`].
    pub struct ModulatedNormBackward as it {
        required {
            /// RMSNorm or LayerNorm.
            norm: Norm;
            /// The forward's input.
            x: Matrix = Read(Rows, Element).leader();
            /// The forward's scale.
            scale: Matrix = Read(Table, ElementOrF32);
            /// The gradient of y, in x's type.
            dy: Matrix = Read(Rows, Element);
            /// The forward's `rstd`.
            rstd: Array = Read(PerRow, F32);
            /// Receives the gradient of x, in its type.
            dx: Matrix = Write(Rows, Element);
        }
        optional {
            /// The forward's `mean`, which LayerNorm must have.
            mean: Option<Array> = Read(PerRow, F32);
            /// The forward's weight.
            weight: Option<Array> = Read(PerColumn, ElementOrF32);
            /// The forward's weight offset.
            weight_offset: f32;
            /// The forward's bias.
            bias: Option<Array> = Read(PerColumn, ElementOrF32);
            /// The forward's rounding.
            rounding: Rounding;
            /// Receives the K x N values of the scale's gradient, in x's type or f32.
            dscale: Option<Array> = Write(List, ElementOrF32);
            /// The same for the shift.
            dshift: Option<Array> = Write(List, ElementOrF32);
            /// Receives the weight's gradient, in x's type or f32. Beside a sum for each sample, it
            /// takes a further read of x and dy.
            dweight: Option<Array> = Write(PerColumn, ElementOrF32);
            /// The same for the bias.
            dbias: Option<Array> = Write(PerColumn, ElementOrF32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}
