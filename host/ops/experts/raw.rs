//! The operands of a layer of experts.

use super::safe::ExpertLayout;
use crate::{Activation, safe::declare};
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// `y[t]` is the sum over k of `weights[t, k] * down[e] · glu(gate_up[e] · x[t])`, where `e` is
    /// `indices[t, k]`. It is summed in f32 in the order of k, and the host never learns of the routes.
    ///
    /// An index of E adds nothing. Any other that is out of range makes its token's result NaN.
    /// It needs Hopper, and matrices whose rows start and end on multiples of 16 bytes.
    pub struct Experts as it {
        required {
            /// The number of experts, and how their weights are stored.
            layout: ExpertLayout;
            /// What the gate passes through.
            activation: Activation;
            /// T x H, in f16 or bf16.
            x: Matrix = Read(Rows, Element).leader();
            /// T times K, i32 or i64.
            indices: Array = Read(List, Index).indexing(it.layout.experts, Some(it.layout.experts as i64));
            /// T x K, in x's type or f32.
            weights: Matrix = Read(Table, ElementOrF32);
            /// 2I x H for each expert, below each other. The gate's rows come first.
            gate_up: Matrix = Read(Table, Element);
            /// H x I for each expert.
            down: Matrix = Read(Table, Element);
            /// The output: T x H.
            y: Matrix = Write(Rows, Element);
        }
        optional {
            /// 2I for each expert.
            gate_up_bias: Option<Array> = Read(List, Element);
            /// H for each expert. It is under the routing weight.
            down_bias: Option<Array> = Read(List, Element);
            /// Receives the gates and ups for the backward: [`ExpertLayout::slots`] rows of 2I.
            kept: Option<Matrix> = Write(Table, Element);
            /// One i32 that is set to 1 if an index is out of range. It is never cleared.
            bad_index: Option<Array> = Update(One, I32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}

declare! {
    /// The gradients of [`Experts`]. Each is like its operand, and one that is absent costs nothing.
    /// Those of the parameters may also be f32. An expert with no token gets zeros.
    pub struct ExpertsBackward as it {
        required {
            /// The forward's, as are the operands of the same names.
            layout: ExpertLayout;
            /// What the gate passed through.
            activation: Activation;
            /// T x H.
            x: Matrix = Read(Rows, Element).leader();
            /// T times K.
            indices: Array = Read(List, Index).indexing(it.layout.experts, Some(it.layout.experts as i64));
            /// T x K.
            weights: Matrix = Read(Table, ElementOrF32);
            /// 2I x H for each expert.
            gate_up: Matrix = Read(Table, Element);
            /// H x I for each expert.
            down: Matrix = Read(Table, Element);
            /// What the forward left there.
            kept: Matrix = Read(Table, Element);
            /// The gradient of y.
            dy: Matrix = Read(Rows, Element);
        }
        optional {
            /// H for each expert.
            down_bias: Option<Array> = Read(List, Element);
            /// Receives the gradient of `x`.
            dx: Option<Matrix> = Write(Rows, Element);
            /// Receives the gradient of `weights`.
            dweights: Option<Matrix> = Write(Table, ElementOrF32);
            /// Receives the gradient of `gate_up`.
            dgate_up: Option<Matrix> = Write(Table, ElementOrF32);
            /// Receives the gradient of `down`.
            ddown: Option<Matrix> = Write(Table, ElementOrF32);
            /// Receives E x 2I.
            dgate_up_bias: Option<Matrix> = Write(Table, ElementOrF32);
            /// Receives E x H.
            ddown_bias: Option<Matrix> = Write(Table, ElementOrF32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}
