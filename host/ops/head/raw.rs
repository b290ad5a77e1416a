//! The operands of a head.

use super::safe::HeadOptions;
use crate::{DivergenceOptions, LossOptions, ProbabilityOptions, Reduction, safe::declare};
use rowfuse_runtime::{Array, Matrix};

declare! {
    /// The [`CrossEntropy`](crate::raw::CrossEntropy) of `(input · weightᵀ + bias) * logit_scale`, and the
    /// gradients that are asked for. Ignored tokens cost no product, and the host never counts them.
    ///
    /// The rows of each matrix start and end on multiples of 16 bytes. On Hopper, in bf16, with no smoothing
    /// and no softcap above 64, the softmax is the product's epilogue.
    /// Otherwise a row kernel reads the logits.
    pub struct LinearCrossEntropy as it {
        required {
            /// M x K, in f16 or bf16.
            input: Matrix = Read(Table, Element).leader();
            /// N x K, in the input's type.
            weight: Matrix = Read(Table, Element);
            /// M class indices, i32 or i64.
            targets: Array = Read(PerRow, Index).indexing(it.weight.total_rows(), Some(it.loss_options.ignore_index));
            /// Receives the loss in f32: M values with no reduction, else one.
            loss: Array = Write(One, F32).extent_if(it.loss_options.reduction == Reduction::None, PerRow);
        }
        optional {
            /// The scale of the logits, and the size of a chunk.
            head: HeadOptions;
            /// The definition of the loss. The default is PyTorch's, the mean.
            loss_options: LossOptions;
            /// N values in the input's type.
            bias: Option<Array> = Read(PerColumn, Element);
            /// N weights, in the input's type or f32.
            class_weights: Option<Array> = Read(PerColumn, ElementOrF32);
            /// One f32, i64 or i32 that the loss, and so each gradient, is divided by. The reduction must
            /// not be a mean.
            divisor: Option<Array> = Read(One, Count);
            /// One f32, or M, by which the gradients are multiplied before they are rounded.
            upstream: Option<Array> = Read(One, F32).extent_if(it.upstream.is_some_and(|it| it.len != 1), PerRow);
            /// Receives the gradient of `input`. Each gradient has the input's type or f32.
            dinput: Option<Matrix> = Write(Table, ElementOrF32);
            /// Receives the gradient of `weight`.
            dweight: Option<Matrix> = Write(Table, ElementOrF32);
            /// Receives the gradient of `bias`, in f32.
            dbias: Option<Array> = Write(PerColumn, F32);
            /// One i32 that is set to 1 if a target is out of range. It is never cleared.
            bad_target: Option<Array> = Update(One, I32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}

declare! {
    /// The [`LogProbs`](crate::raw::LogProbs) of `(input · weightᵀ + bias) * logit_scale`, from the epilogue
    /// of that product. No logit is stored, and ignored tokens cost no product.
    ///
    /// It needs Hopper, a softcap of at most 64, and matrices whose rows start and end on multiples of 16 bytes.
    pub struct LinearLogProbs as it {
        required {
            /// M x K, in bf16.
            input: Matrix = Read(Table, Element).leader();
            /// N x K, in bf16.
            weight: Matrix = Read(Table, Element);
            /// M class indices, i32 or i64.
            targets: Array = Read(PerRow, Index).indexing(it.weight.total_rows(), Some(it.definition.ignore_index));
            /// Receives M log-probabilities in f32.
            log_prob: Array = Write(PerRow, F32);
        }
        optional {
            /// The scale of the logits, and the size of a chunk.
            head: HeadOptions;
            /// The temperature, the softcap and the ignored index.
            definition: ProbabilityOptions;
            /// N values in bf16.
            bias: Option<Array> = Read(PerColumn, Element);
            /// Receives M entropies in f32, in nats. The backward needs them.
            entropy: Option<Array> = Write(PerRow, F32);
            /// Receives M i32: 1 where the target is the first of the largest logits, else 0.
            is_top1: Option<Array> = Write(PerRow, I32);
            /// Receives each row's largest logit after the softcap and the temperature, for the backward.
            peak: Option<Array> = Write(PerRow, F32);
            /// Receives each row's log-sum-exp less its `peak`, for the backward.
            log_sum: Option<Array> = Write(PerRow, F32);
            /// One i32 that is set to 1 if a target is out of range. It is never cleared.
            bad_target: Option<Array> = Update(One, I32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}

declare! {
    /// The gradients of [`LinearLogProbs`], from what it stored. It makes the logits again.
    pub struct LinearLogProbsBackward as it {
        required {
            /// The forward's, as are all operands and settings of the same names.
            input: Matrix = Read(Table, Element).leader();
            /// N x K.
            weight: Matrix = Read(Table, Element);
            /// M class indices.
            targets: Array = Read(PerRow, Index).indexing(it.weight.total_rows(), Some(it.definition.ignore_index));
            /// M values.
            log_prob: Array = Read(PerRow, F32);
            /// M values.
            entropy: Array = Read(PerRow, F32);
            /// M values.
            peak: Array = Read(PerRow, F32);
            /// M values.
            log_sum: Array = Read(PerRow, F32);
        }
        optional {
            /// The scale of the logits, and the size of a chunk.
            head: HeadOptions;
            /// The temperature, the softcap and the ignored index.
            definition: ProbabilityOptions;
            /// N values.
            bias: Option<Array> = Read(PerColumn, Element);
            /// The gradient of `log_prob`: M values in f32. It is 0 if absent.
            dlog_prob: Option<Array> = Read(PerRow, F32);
            /// The same for `entropy`.
            dentropy: Option<Array> = Read(PerRow, F32);
            /// Receives the gradient of `input`, in bf16 or f32.
            dinput: Option<Matrix> = Write(Table, ElementOrF32);
            /// Receives the gradient of `weight`, in bf16 or f32.
            dweight: Option<Matrix> = Write(Table, ElementOrF32);
            /// Receives the gradient of `bias`, in f32.
            dbias: Option<Array> = Write(PerColumn, F32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}

declare! {
    /// The [`Divergence`](crate::raw::Divergence) of two heads' logits, rounded to bf16, and the student's
    /// gradients that are asked for. Each product's epilogue finds its softmax, and masked tokens cost no product.
    ///
    /// It needs Hopper, softcaps of at most 64, and matrices whose rows start and end on multiples of 16 bytes.
    pub struct LinearDivergence as it {
        required {
            /// The student's: M x K, in bf16.
            input: Matrix = Read(Table, Element).leader();
            /// N x K, in bf16.
            weight: Matrix = Read(Table, Element);
            /// M rows of any width, in bf16.
            teacher_input: Matrix = Read(Table, Element);
            /// N rows of that width, in bf16.
            teacher_weight: Matrix = Read(Table, Element);
            /// Receives M values in f32.
            divergence: Array = Write(PerRow, F32);
        }
        optional {
            /// The scale of the student's logits, and the size of a chunk.
            head: HeadOptions;
            /// The scale of the teacher's logits, which is 1 if absent.
            teacher_logit_scale: Option<f32>;
            /// Beta, the temperature and the softcaps.
            definition: DivergenceOptions;
            /// N values in bf16.
            bias: Option<Array> = Read(PerColumn, Element);
            /// The same for the teacher.
            teacher_bias: Option<Array> = Read(PerColumn, Element);
            /// M values, i32 or i64. A row with 0 gives 0 and no gradient, whatever it holds.
            mask: Option<Array> = Read(PerRow, Index).indexing(2, Some(0));
            /// One f32, or M, by which the gradients are multiplied before they are rounded.
            upstream: Option<Array> = Read(One, F32).extent_if(it.upstream.is_some_and(|it| it.len != 1), PerRow);
            /// Receives the gradient of `input`, in bf16 or f32.
            dinput: Option<Matrix> = Write(Table, ElementOrF32);
            /// Receives the gradient of `weight`, in bf16 or f32.
            dweight: Option<Matrix> = Write(Table, ElementOrF32);
            /// Receives the gradient of `bias`, in f32.
            dbias: Option<Array> = Write(PerColumn, F32);
            /// At least `workspace_bytes` of scratch memory, aligned to 4 bytes.
            workspace: Option<Array> = Write(Workspace, Bytes);
        }
    }
}
