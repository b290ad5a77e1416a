//! The operands of the log-probabilities.

use super::settings::ProbabilityOptions;
use crate::{ClassShard, safe::declare};
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// For M rows of N classes: the target's log-probability, the entropy and the top-1 flag, from one
    /// read of the logits. A target that is neither a class nor the ignored index gives NaN.
    pub struct LogProbs as it {
        required {
            /// f32, f16 or bf16.
            logits: Matrix = Read(Rows, Element).leader();
            /// M class indices, i32 or i64.
            targets: Array = Read(PerRow, Index)
                .indexing(ClassShard::or_whole(it.shard, it.logits.columns).classes, Some(it.definition.ignore_index));
            /// Receives M log-probabilities in f32.
            log_prob: Array = Write(PerRow, F32);
        }
        optional {
            /// The temperature, the softcap and the ignored index.
            definition: ProbabilityOptions;
            /// Receives M entropies in f32, in nats. The backward needs them.
            entropy: Option<Array> = Write(PerRow, F32);
            /// Receives M i32: 1 where the target is the first of the largest logits, else 0.
            is_top1: Option<Array> = Write(PerRow, I32);
            /// Receives each row's largest logit after the softcap and the temperature, for the backward.
            peak: Option<Array> = Write(PerRow, F32);
            /// Receives each row's log-sum-exp less its `peak`, for the backward.
            log_sum: Option<Array> = Write(PerRow, F32);
            /// Makes the results those of a shard of the classes alone. `log_prob` then receives only the
            /// target's logit after the softcap and the temperature, or 0 if the shard lacks it. A shard
            /// that is all masked has entropy 0, and a row with no class has `peak` and `log_sum` 0.
            shard: Option<ClassShard>;
            /// For a shard: receives `exp(log_sum)` less the target's term, or 0 for a row with no class.
            others: Option<Array> = Write(PerRow, F32);
            /// Receives each row's largest logit as it is stored, which says which shard has the top class.
            top_logit: Option<Array> = Write(PerRow, F32);
        }
    }
}

declare! {
    /// The gradient of [`LogProbs`], from what it stored.
    pub struct LogProbsBackward as it {
        required {
            /// The forward's logits.
            logits: Matrix = Read(Rows, Element).leader().in_place();
            /// The forward's targets.
            targets: Array = Read(PerRow, Index)
                .indexing(ClassShard::or_whole(it.shard, it.logits.columns).classes, Some(it.definition.ignore_index));
            /// The forward's `log_prob`.
            log_prob: Array = Read(PerRow, F32);
            /// The forward's `entropy`.
            entropy: Array = Read(PerRow, F32);
            /// The forward's `peak`.
            peak: Array = Read(PerRow, F32);
            /// The forward's `log_sum`.
            log_sum: Array = Read(PerRow, F32);
            /// Receives the gradient of the logits, in their type. It may be `logits` itself.
            gradient: Matrix = Write(Rows, Element).in_place();
        }
        optional {
            /// The forward's definition.
            definition: ProbabilityOptions;
            /// The gradient of `log_prob`: M values in f32. It is 0 if absent.
            dlog_prob: Option<Array> = Read(PerRow, F32);
            /// The same for `entropy`.
            dentropy: Option<Array> = Read(PerRow, F32);
            /// The forward's shard. The four results above are then those of all shards together.
            shard: Option<ClassShard>;
        }
    }
}
