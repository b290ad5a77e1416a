//! The operands of a product in FP8, and of its casts.

use super::safe::Scaling;
use crate::{Activation, safe::declare};
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// [`Linear`](crate::raw::Linear) of two factors from [`CastFp8`]. After each 128 values of K, the
    /// sums are scaled and added up in f32.
    ///
    /// It needs Hopper, and factors and scales whose rows start on multiples of 16 bytes.
    pub struct LinearFp8 as it {
        required {
            /// M x K in E4M3, where K is a multiple of 16.
            x: Matrix = Read(Table, Fp8).leader();
            /// Its scales, by [`Scaling::Rows`].
            x_scales: Matrix = Read(Table, F32);
            /// N x K in E4M3.
            weight: Matrix = Read(Table, Fp8);
            /// Its scales, by [`Scaling::Blocks`].
            weight_scales: Matrix = Read(Table, F32);
            /// The output: M x N, in f16, bf16 or f32.
            y: Matrix = Write(Rows, ElementOrF32);
        }
        optional {
            /// N values. It, the adapter and a 16-bit `y` have one type.
            bias: Option<Array> = Read(PerColumn, Element);
            /// Lies to the right of `y`, which must end on a multiple of 64.
            second_y: Option<Matrix> = Write(Table, ElementOrF32);
            /// Lies beyond that.
            third_y: Option<Matrix> = Write(Table, ElementOrF32);
            /// Says that those two lie below `y`.
            joined_down: bool;
            /// M x R. `low_x · low_weightᵀ`, such as a LoRA adapter, is added to the sums.
            low_x: Option<Matrix> = Read(Table, Element);
            /// N x R.
            low_weight: Option<Matrix> = Read(Table, Element);
            /// Room for the parts of a product that has few tiles and a long K.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}

declare! {
    /// Makes factors for [`LinearFp8`] of a matrix and of its transpose, in one pass. [`Scaling::sizes`]
    /// has the sizes of the outputs.
    ///
    /// A scale is the least power of two, from 2^-126, that brings its values within 448. NaN stays NaN.
    /// An infinity makes its scale infinite, and so every sum that it is in NaN.
    ///
    /// It needs Hopper, and matrices whose rows start and end on multiples of 16 bytes.
    pub struct CastFp8 as it {
        required {
            /// M x N, in f16 or bf16.
            x: Matrix = Read(Table, Element).leader();
        }
        optional {
            /// Lies to the right of `x`, which must end on a multiple of 64.
            second_x: Option<Matrix> = Read(Table, Element);
            /// Lies beyond that.
            third_x: Option<Matrix> = Read(Table, Element);
            /// Says that those two lie below `x`.
            joined_down: bool;
            /// With this, `x` is a gate, and what is cast is the rounded [`Glu`](crate::raw::Glu) of the two.
            up: Option<Matrix> = Read(Table, Element);
            /// What that gate passes through.
            activation: Activation;
            /// Receives the values, in E4M3.
            y: Option<Matrix> = Write(Table, Fp8);
            /// Receives their scales.
            scales: Option<Matrix> = Write(Table, F32);
            /// Which of them share a scale.
            scaling: Scaling;
            /// The same three for the transpose.
            transposed: Option<Matrix> = Write(Table, Fp8);
            /// Receives its scales.
            transposed_scales: Option<Matrix> = Write(Table, F32);
            /// Which of its values share a scale.
            transposed_scaling: Scaling;
        }
    }
}

declare! {
    /// [`GluBackward`](crate::raw::GluBackward), which also casts its rounded results as [`CastFp8`] would.
    /// So it makes the factors of the three products that follow it in a gated MLP.
    ///
    /// It needs what [`CastFp8`] does, and N must be a multiple of 128.
    pub struct GluBackwardFp8 as it {
        required {
            /// The forward's.
            activation: Activation;
            /// M x N, in f16 or bf16.
            gate: Matrix = Read(Rows, Element).leader();
            /// M x N.
            up: Matrix = Read(Rows, Element);
            /// The gradient of their gated product.
            dy: Matrix = Read(Rows, Element).in_place();
            /// Receives the gradient of the gate. It may be `dy` itself.
            dgate: Matrix = Write(Rows, Element).in_place();
            /// Receives the gradient of `up`.
            dup: Matrix = Write(Rows, Element);
        }
        optional {
            /// Receives `dgate` and `dup` side by side, by [`Scaling::Rows`].
            both: Option<Matrix> = Write(Table, Fp8);
            /// Receives its scales.
            both_scales: Option<Matrix> = Write(Table, F32);
            /// Receives the transpose of those two, by [`Scaling::Rows`].
            transposed: Option<Matrix> = Write(Table, Fp8);
            /// Receives its scales.
            transposed_scales: Option<Matrix> = Write(Table, F32);
            /// Receives the transpose of the gated product, by [`Scaling::Blocks`].
            product: Option<Matrix> = Write(Table, Fp8);
            /// Receives its scales.
            product_scales: Option<Matrix> = Write(Table, F32);
        }
    }
}
