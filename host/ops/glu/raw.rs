//! The operands of the gated linear units.

use super::settings::Activation;
use crate::safe::declare;
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// `y = activation(gate) * up`, for M rows of N columns. The two may be the halves of one matrix, or
    /// its alternate columns. Any other column stride works too, more slowly.
    pub struct Glu as it {
        required {
            /// What the gate passes through.
            activation: Activation;
            /// f32, f16 or bf16.
            gate: Matrix = Read(Rows, Element).leader().skipping_columns().in_place();
            /// In the gate's type.
            up: Matrix = Read(Rows, Element).skipping_columns().in_place();
            /// The output, in the gate's type or FP8. It may be `gate` or `up` itself.
            y: Matrix = Write(Rows, ElementOrFp8).in_place();
        }
        optional {
            /// The scales that an FP8 `y` needs, as for [`NormForward`](crate::raw::NormForward::block_scale_inv).
            block_scale_inv: Option<Array> = Write(List, F32);
            /// Rounds each of them up to a power of two.
            power_of_two: bool;
        }
    }
}

declare! {
    /// The gradients of [`Glu`]. Each output may be one of the inputs.
    pub struct GluBackward as it {
        required {
            /// The forward's.
            activation: Activation;
            /// The forward's gate.
            gate: Matrix = Read(Rows, Element).leader().skipping_columns().in_place();
            /// The forward's `up`.
            up: Matrix = Read(Rows, Element).skipping_columns().in_place();
            /// The gradient of y, in the gate's type.
            dy: Matrix = Read(Rows, Element).in_place();
            /// Receives the gradient of the gate, in its type.
            dgate: Matrix = Write(Rows, Element).skipping_columns().in_place();
            /// Receives the gradient of `up`.
            dup: Matrix = Write(Rows, Element).skipping_columns().in_place();
        }
        optional {
            /// Receives the forward's y again, so that it need not be kept for the next weight's gradient.
            product: Option<Matrix> = Write(Rows, Element).in_place();
        }
    }
}
