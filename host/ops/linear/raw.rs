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
            /// Room for the parts of a product that has few tiles and a long K.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}
