//! The operands of a divergence.

use super::settings::DivergenceOptions;
use crate::{ops::cross_entropy::raw::is_per_row, safe::declare};
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// For M rows of N classes: how far the student's softmax is from the teacher's, in nats, and with
    /// `gradient` also its gradient, in one launch.
    ///
    /// A logit of minus infinity is a class of probability 0. A KL is infinite where only its second
    /// softmax has such a class, and the reverse KL's gradient is then NaN.
    pub struct Divergence as it {
        required {
            /// The student's logits: f32, f16 or bf16.
            student: Matrix = Read(Rows, Element).leader().in_place();
            /// The teacher's logits, in the same type or f32.
            teacher: Matrix = Read(Rows, ElementOrF32);
            /// Receives M values in f32.
            divergence: Array = Write(PerRow, F32);
        }
        optional {
            /// Beta, the temperature and the softcaps.
            definition: DivergenceOptions;
            /// M values, i32 or i64. A row with 0 gives 0 and a gradient of zeros, whatever it holds.
            mask: Option<Array> = Read(PerRow, Index).indexing(2, Some(0));
            /// Receives the gradient of the student's logits, in their type. It may be `student` itself.
            gradient: Option<Matrix> = Write(Rows, Element).in_place();
            /// One f32, or M, by which the gradient is multiplied before it is rounded.
            upstream: Option<Array> = Read(One, F32).extent_if(is_per_row(it.upstream), PerRow);
            /// One f32, i64 or i32 by which the gradient, and it alone, is divided.
            divisor: Option<Array> = Read(One, Count);
        }
    }
}
