//! The operands of the rotations.

use crate::{Rounding, safe::declare};
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// Rotary position embedding: a pair `(a, b)` becomes `(a cos - b sin, b cos + a sin)`, each column with
    /// its own entry of the tables. With weights, each head is RMS-normalised first.
    ///
    /// A row is one head of N columns, and the rows go token by token. Heads that lie otherwise in memory
    /// are a matrix with a token's heads in a slab, and a sample's tokens in a batch.
    pub struct Rope as it {
        required {
            /// The rows of `q` that each token has.
            heads: usize;
            /// The queries: f32, f16 or bf16.
            q: Matrix = Read(Rows, Element).leader().nested();
            /// A row for each position, in q's type or f32. They start again until every token has one. Its
            /// R columns are even in number: columns from R on pass through.
            cos: Matrix = Read(Table, ElementOrF32);
            /// Of the same size.
            sin: Matrix = Read(Table, ElementOrF32);
            /// Receives the rotated queries, in their type.
            q_out: Matrix = Write(Rows, Element).nested();
        }
        optional {
            /// The keys, in q's type, with any number of heads for each token.
            k: Option<Matrix> = Read(Table, Element).nested();
            /// Receives the rotated keys.
            k_out: Option<Matrix> = Write(Table, Element).nested();
            /// Pairs neighbours, rather than `i` and `i + R / 2`.
            interleaved: bool;
            /// The N factors of the queries' norm, in their type or f32.
            q_weight: Option<Array> = Read(PerColumn, ElementOrF32);
            /// Those of the keys', in the same type. It goes with `k` and `q_weight`.
            k_weight: Option<Array> = Read(PerColumn, ElementOrF32);
            /// Added to the mean square. Finite, and not negative.
            eps: f32;
            /// Added to each weight in f32.
            weight_offset: f32;
            /// Whether a normalised head is also rounded to q's type before the weight.
            rounding: Rounding;
            /// Receives an f32 for each query head and then each key head of each token, which the norm's
            /// backward needs.
            rstd: Option<Array> = Write(List, F32);
        }
    }
}

declare! {
    /// The gradients of [`Rope`]. The tables get none. If the forward had weights, this needs them, and
    /// its `q`, `k` and `rstd`.
    pub struct RopeBackward as it {
        required {
            /// The forward's heads.
            heads: usize;
            /// The gradient of `q_out`: f32, f16 or bf16.
            dq_out: Matrix = Read(Rows, Element).leader().nested();
            /// The forward's cosines.
            cos: Matrix = Read(Table, ElementOrF32);
            /// The forward's sines.
            sin: Matrix = Read(Table, ElementOrF32);
            /// Receives the gradient of `q`.
            dq: Matrix = Write(Rows, Element).nested();
        }
        optional {
            /// The gradient of `k_out`.
            dk_out: Option<Matrix> = Read(Table, Element).nested();
            /// Receives the gradient of `k`.
            dk: Option<Matrix> = Write(Table, Element).nested();
            /// The forward's pairing.
            interleaved: bool;
            /// The forward's weight for the queries.
            q_weight: Option<Array> = Read(PerColumn, ElementOrF32);
            /// The forward's weight for the keys.
            k_weight: Option<Array> = Read(PerColumn, ElementOrF32);
            /// The forward's queries.
            q: Option<Matrix> = Read(Rows, Element).nested();
            /// The forward's keys.
            k: Option<Matrix> = Read(Table, Element).nested();
            /// The forward's `rstd`.
            rstd: Option<Array> = Read(List, F32);
            /// The forward's weight offset.
            weight_offset: f32;
            /// The forward's rounding.
            rounding: Rounding;
            /// Receives the N values of the gradient of `q_weight`, in q's type or f32.
            dq_weight: Option<Array> = Write(List, ElementOrF32);
            /// The same for `k_weight`.
            dk_weight: Option<Array> = Write(List, ElementOrF32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}
