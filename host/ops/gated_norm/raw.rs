//! The operands of the gated norm.

use crate::{Rounding, safe::declare};
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// `y = rms_norm(x) * weight * silu(gate)`, or with the gate first `rms_norm(x * silu(gate)) * weight`.
    /// There are M rows of N columns.
    pub struct GatedNorm as it {
        required {
            /// The input: f32, f16 or bf16.
            x: Matrix = Read(Rows, Element).leader().in_place();
            /// In x's type.
            gate: Matrix = Read(Rows, Element).in_place();
            /// The output, in x's type. It may be `x` or `gate` itself.
            y: Matrix = Write(Rows, Element).in_place();
            /// Added to the mean square. Finite, and not negative.
            eps: f32;
        }
        optional {
            /// Applies the gate before the norm, as Mamba2 does.
            gate_first: bool;
            /// Normalises each of so many equal groups of columns by itself. The rows must then be evenly
            /// spaced. 0 stands for 1.
            groups: usize;
            /// N factors, in x's type or f32.
            weight: Option<Array> = Read(PerColumn, ElementOrF32);
            /// Added to each weight in f32.
            weight_offset: f32;
            /// Whether the normalised row is also rounded to x's type before the weight.
            rounding: Rounding;
            /// Receives an f32 for each group of each row, which the backward needs.
            rstd: Option<Array> = Write(PerRow, F32).extent_if(it.groups > 1, List);
        }
    }
}

declare! {
    /// The gradients of [`GatedNorm`].
    pub struct GatedNormBackward as it {
        required {
            /// The forward's input.
            x: Matrix = Read(Rows, Element).leader();
            /// The forward's gate.
            gate: Matrix = Read(Rows, Element);
            /// The gradient of y, in x's type.
            dy: Matrix = Read(Rows, Element);
            /// The forward's `rstd`.
            rstd: Array = Read(PerRow, F32).extent_if(it.groups > 1, List);
            /// Receives the gradient of x, in its type.
            dx: Matrix = Write(Rows, Element);
            /// Receives the gradient of the gate.
            dgate: Matrix = Write(Rows, Element);
        }
        optional {
            /// The forward's order.
            gate_first: bool;
            /// The forward's groups.
            groups: usize;
            /// The forward's weight.
            weight: Option<Array> = Read(PerColumn, ElementOrF32);
            /// The forward's weight offset.
            weight_offset: f32;
            /// The forward's rounding.
            rounding: Rounding;
            /// Receives the weight's gradient, in x's type or f32.
            dweight: Option<Array> = Write(PerColumn, ElementOrF32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}
