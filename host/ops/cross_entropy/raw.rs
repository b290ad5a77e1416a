//! The operands and settings of cross-entropy.

use super::{
    settings::{LossOptions, Reduction},
    shard::ClassShard,
};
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
                .indexing(ClassShard::or_whole(it.shard, it.logits.columns).classes, Some(it.loss_options.ignore_index));
            /// Receives the loss in f32: M values with no reduction, else one, which may have the logits' type.
            loss: Array = Write(One, F32OrElement)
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
            upstream: Option<Array> = Read(One, F32OrElement).extent_if(is_per_row(it.upstream), PerRow);
            /// Stands in for an absent `upstream`, in place of 1.
            expected_upstream: Option<f32>;
            /// One f32, i64 or i32 that the loss, and so the gradient, is divided by. It takes the place of
            /// a mean's own count, so the reduction must be another.
            divisor: Option<Array> = Read(One, Count);
            /// One f32 that receives what a mean divides by. As the `divisor` of a sum, it saves the
            /// backward a launch.
            denominator: Option<Array> = Write(One, F32);
            /// One i32 that is set to 1 if a target is out of range. It is never cleared.
            bad_target: Option<Array> = Update(One, I32);
            /// Makes this the first step of a loss whose classes are sharded, with no reduction, divisor
            /// or gradient. `lse` then receives each row's largest logit, its *peak*, and `loss` only the
            /// smoothing's term with that peak in place of the log-sum-exp. A row with no class gives zeros.
            shard: Option<ClassShard>;
            /// For a shard: receives the sum of `exp(logit - peak)` over its classes but the target.
            others: Option<Array> = Write(PerRow, F32);
            /// For a shard: receives the target's logit after the softcap, 0 if the shard lacks it, or
            /// NaN if it is out of range.
            target_logit: Option<Array> = Write(PerRow, F32);
            /// For a shard, if wanted: receives the target's class weight, or 0 if the shard lacks it.
            target_weight: Option<Array> = Write(PerRow, F32);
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
                .indexing(ClassShard::or_whole(it.shard, it.logits.columns).classes, Some(it.loss_options.ignore_index));
            /// The forward's `lse`.
            lse: Array = Read(PerRow, F32);
            /// Receives the gradient of the logits, in their type. It may be `logits` itself, unless it
            /// holds a gradient already.
            gradient: Matrix = Write(Rows, Element)
                .in_place_if(it.held_upstream.is_none())
                .update_if(it.held_upstream.is_some());
        }
        optional {
            /// The forward's definition of the loss.
            loss_options: LossOptions;
            /// The forward's class weights.
            class_weights: Option<Array> = Read(PerColumn, ElementOrF32);
            /// The forward's divisor.
            divisor: Option<Array> = Read(One, Count);
            /// The gradient of the loss: M in f32, or one, which may have the logits' type.
            upstream: Option<Array> = Read(One, F32OrElement).extent_if(is_per_row(it.upstream), PerRow);
            /// Says that `gradient` already holds the result for this upstream gradient, as the forward
            /// leaves it. A row whose `upstream` is that, or absent, is then neither read nor written. Under
            /// default plans, any other gets the very bits that the forward would have given it.
            held_upstream: Option<f32>;
            /// One f32 that receives a single `upstream` if that is not the held one. In pinned memory,
            /// it tells the host what to expect next time, with no wait.
            upstream_seen: Option<Array> = Update(One, F32);
            /// The forward's shard. `lse` is then the largest of all shards' peaks, and a mean is a sum
            /// with a `divisor`.
            shard: Option<ClassShard>;
            /// For a shard: the sum of all shards' `others`, each times `exp(its peak - lse)`.
            others: Option<Array> = Read(PerRow, F32);
            /// For a shard: the sum of all shards' `target_logit`.
            target_logit: Option<Array> = Read(PerRow, F32);
            /// For a shard with class weights: the sum of all shards' `target_weight`.
            target_weight: Option<Array> = Read(PerRow, F32);
            /// For a shard with class weights and smoothing: one f32, the sum of all shards' weights.
            class_weight_sum: Option<Array> = Read(One, F32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}

pub(crate) fn is_per_row(upstream: Option<Array>) -> bool {
    upstream.is_some_and(|upstream| upstream.len != 1)
}
