//! The operands of a gated product.

use crate::{Activation, safe::declare};
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// [`Glu`](crate::raw::Glu) of `x · gate_weightᵀ` and `x · up_weightᵀ`, in the epilogue of one product.
    ///
    /// It needs Hopper, and matrices whose rows start and end on multiples of 16 bytes.
    pub struct LinearGlu as it {
        required {
            /// What the gate passes through.
            activation: Activation;
            /// M x K, in f16 or bf16. All other operands have its type.
            x: Matrix = Read(Table, Element).leader();
            /// N x K. It and `up_weight` may be the halves of one matrix.
            gate_weight: Matrix = Read(Table, Element);
            /// N x K.
            up_weight: Matrix = Read(Table, Element);
            /// The output: M x N.
            y: Matrix = Write(Rows, Element);
        }
        optional {
            /// N values.
            gate_bias: Option<Array> = Read(PerColumn, Element);
            /// N values.
            up_bias: Option<Array> = Read(PerColumn, Element);
            /// Receives the gate before its activation, which the backward needs.
            gate: Option<Matrix> = Write(Rows, Element);
            /// Receives `up`.
            up: Option<Matrix> = Write(Rows, Element);
            /// M x R. Its products with the next two, such as LoRA adapters, are added to the sums.
            low_x: Option<Matrix> = Read(Table, Element);
            /// N x R.
            low_gate_weight: Option<Matrix> = Read(Table, Element);
            /// N x R.
            low_up_weight: Option<Matrix> = Read(Table, Element);
        }
    }
}

declare! {
    /// [`GluBackward`](crate::raw::GluBackward) of `dy · down_weight`, in the epilogue of that product.
    /// The other gradients of a gated MLP are each a [`Linear`](crate::raw::Linear).
    ///
    /// It needs what [`LinearGlu`] does.
    pub struct LinearGluBackward as it {
        required {
            /// The forward's.
            activation: Activation;
            /// M x K, in f16 or bf16: the gradient of the down projection's result.
            dy: Matrix = Read(Table, Element).leader();
            /// K x N: the down projection's weight.
            down_weight: Matrix = Read(Table, Element);
            /// The forward's `gate`.
            gate: Matrix = Read(Rows, Element).in_place();
            /// The forward's `up`.
            up: Matrix = Read(Rows, Element).in_place();
            /// Receives the gradient of the gate. Each output may be `gate` or `up` itself.
            dgate: Matrix = Write(Rows, Element).in_place();
            /// Receives the gradient of `up`.
            dup: Matrix = Write(Rows, Element).in_place();
        }
        optional {
            /// Receives the forward's `y` again, so that it need not be kept for the gradient of `down_weight`.
            product: Option<Matrix> = Write(Rows, Element).in_place();
            /// M x R. `low_dy · low_weight`, an adapter's share, is added to the sums.
            low_dy: Option<Matrix> = Read(Table, Element);
            /// R x N.
            low_weight: Option<Matrix> = Read(Table, Element);
        }
    }
}
