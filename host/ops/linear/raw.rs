//! The operands of a product.

use crate::safe::declare;
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// `y = x · weightᵀ + bias` on the tensor cores, summed in f32 and rounded once. Any of M, N and K
    /// may be 0.
    ///
    /// The gradients are the same operation on the operands as they lie: `dx` is that of `dy` and
    /// `weight` with `transposed_weight`, and `dweight` that of `dy` and `x` with both flags.
    ///
    /// On Hopper, one launch serves the linears of one input, such as q, k and v. Each of `x`, `weight`
    /// and `y` may then be joined from up to three matrices, of which all but the last have a multiple of
    /// 64 along the joint. Those, and an adapter, need rows that start on multiples of 16 bytes.
    ///
    /// It is fastest if the rows of each matrix start and end on multiples of 16 bytes.
    pub struct Linear as it {
        required {
            /// M x K, in f16 or bf16.
            x: Matrix = Read(Table, Element).leader();
            /// N x K, in x's type.
            weight: Matrix = Read(Table, Element);
            /// The output: M x N, in x's type or f32.
            y: Matrix = Write(Rows, ElementOrF32).update_if(it.accumulate);
        }
        optional {
            /// N values in x's type.
            bias: Option<Array> = Read(PerColumn, Element);
            /// Says that `x` is stored as K x M.
            transposed_x: bool;
            /// Says that `weight` is stored as K x N.
            transposed_weight: bool;
            /// Adds the result to `y`, which must be f32.
            accumulate: bool;
            /// Is added to the result. It is like `y`, which must be in one piece. Its rows start and
            /// end on multiples of 16 bytes.
            residual: Option<Matrix> = Read(Rows, ElementOrF32);
            /// Lies to the right of `x`, as that is stored.
            second_x: Option<Matrix> = Read(Table, Element);
            /// Lies to the right of that.
            third_x: Option<Matrix> = Read(Table, Element);
            /// Lies below `weight`, as that is stored.
            second_weight: Option<Matrix> = Read(Table, Element);
            /// Lies below that.
            third_weight: Option<Matrix> = Read(Table, Element);
            /// Lies to the right of `y`, or with `transposed_x`, below it.
            second_y: Option<Matrix> = Write(Table, ElementOrF32);
            /// Lies beyond that.
            third_y: Option<Matrix> = Write(Table, ElementOrF32);
            /// M x R, stored as `x` is. `low_x · low_weightᵀ`, such as a LoRA adapter, is added to the sums.
            low_x: Option<Matrix> = Read(Table, Element);
            /// N x R, stored as `weight` is.
            low_weight: Option<Matrix> = Read(Table, Element);
            /// Room for the parts of a product that has few tiles and a long K.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}
