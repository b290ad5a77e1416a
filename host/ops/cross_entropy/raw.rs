//! The operands and settings of cross-entropy.

use super::settings::{LossOptions, Reduction};
use crate::safe::declare;
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// The loss of M rows of N classes, and with `gradient` also its gradient, in one pass over the logits.
    ///
    /// A target that is neither a class nor the ignored index gives its row a NaN loss and a NaN
    /// gradient, and does not count towards the mean.
    pub struct CrossEntropy as it {
        required {
            /// f32, f16 or bf16.
            logits: Matrix = Read(Rows, Element).leader().in_place();
            /// M class indices, i32 or i64.
            targets: Array = Read(PerRow, Index)
                .indexing(it.logits.columns, Some(it.loss_options.ignore_index));
            /// Receives the loss in f32: M values with no reduction, else one.
            loss: Array = Write(One, F32)
                .extent_if(it.loss_options.reduction == Reduction::None, PerRow);
        }
        optional {
            /// The definition of the loss. The default is PyTorch's, the mean.
            loss_options: LossOptions;
            /// N weights, in the logits' type or f32.
            class_weights: Option<Array> = Read(PerColumn, ElementOrF32);
            /// Receives the log-sum-exp of every row, after the softcap, in f32. The backward needs it.
            lse: Option<Array> = Write(PerRow, F32);
            /// Receives the gradient of the logits, in their type. It may be `logits` itself.
            gradient: Option<Matrix> = Write(Rows, Element).in_place();
            /// One f32, or M, by which the gradient is multiplied before it is rounded. A loss scale
            /// given here keeps an f16 gradient from underflow.
            upstream: Option<Array> = Read(One, F32).extent_if(is_per_row(it.upstream), PerRow);
            /// One i32 that is set to 1 if a target is out of range. It is never cleared.
            bad_target: Option<Array> = Update(One, I32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}

declare! {
    /// The gradient of [`CrossEntropy`], from the log-sum-exp that it stored.
    pub struct CrossEntropyBackward as it {
        required {
            /// The forward's logits.
            logits: Matrix = Read(Rows, Element).leader().in_place();
            /// The forward's targets.
            targets: Array = Read(PerRow, Index)
                .indexing(it.logits.columns, Some(it.loss_options.ignore_index));
            /// The forward's `lse`.
            lse: Array = Read(PerRow, F32);
            /// Receives the gradient of the logits, in their type. It may be `logits` itself, unless it
            /// holds a gradient already.
            gradient: Matrix = Write(Rows, Element)
                .in_place_if(!it.holds_unit_gradient)
                .update_if(it.holds_unit_gradient);
        }
        optional {
            /// The forward's definition of the loss.
            loss_options: LossOptions;
            /// The forward's class weights.
            class_weights: Option<Array> = Read(PerColumn, ElementOrF32);
            /// The gradient of the loss: one f32, or M. It is 1 if absent.
            upstream: Option<Array> = Read(One, F32).extent_if(is_per_row(it.upstream), PerRow);
            /// Says that `gradient` already holds the result for an upstream gradient of 1, as the forward
            /// leaves it. Where `upstream` turns out to be 1, the row is then neither read nor written.
            holds_unit_gradient: bool;
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}

pub(super) fn is_per_row(upstream: Option<Array>) -> bool {
    upstream.is_some_and(|upstream| upstream.len != 1)
}
