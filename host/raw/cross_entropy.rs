//! The arguments of cross-entropy. There are M rows of N classes.
//!
//! A target that is neither a class nor the ignored index gives its row a NaN loss and a NaN
//! gradient, and does not count towards the mean.

use super::{Array, Matrix};
use crate::{LaunchOptions, LossOptions};

/// The loss, and with `gradient` also its gradient, in one pass over the logits.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CrossEntropy {
    /// f32, f16 or bf16.
    pub logits: Matrix,
    /// M class indices, i32 or i64.
    pub targets: Array,
    /// Receives the loss in f32: M values with no reduction, else one.
    pub loss: Array,
    /// The definition of the loss.
    pub loss_options: LossOptions,
    /// N weights, in the logits' type or f32.
    pub class_weights: Option<Array>,
    /// Receives the log-sum-exp of every row, after the softcap, in f32.
    pub lse: Option<Array>,
    /// Receives the gradient of the logits, in their type. It may be `logits` itself.
    pub gradient: Option<Matrix>,
    /// One f32, or M, by which the gradient is multiplied before it is rounded. A loss scale given
    /// here keeps an f16 gradient from underflow.
    pub upstream: Option<Array>,
    /// One i32 that is set to 1 if a target is out of range. It is never cleared.
    pub bad_target: Option<Array>,
    /// [`workspace_bytes`](super::Operation::workspace_bytes) of memory, aligned to 4 bytes.
    pub workspace: Option<Array>,
    /// How to use the GPU.
    pub options: LaunchOptions,
}

impl CrossEntropy {
    /// The mean loss alone.
    #[inline]
    pub fn new(logits: Matrix, targets: Array, loss: Array) -> Self {
        Self {
            logits,
            targets,
            loss,
            loss_options: LossOptions::default(),
            class_weights: None,
            lse: None,
            gradient: None,
            upstream: None,
            bad_target: None,
            workspace: None,
            options: LaunchOptions::default(),
        }
    }
}

/// The gradient of [`CrossEntropy`], from the log-sum-exp that it stored.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CrossEntropyBackward {
    /// The forward's logits.
    pub logits: Matrix,
    /// The forward's targets.
    pub targets: Array,
    /// The forward's `lse`.
    pub lse: Array,
    /// Receives the gradient of the logits, in their type. It may be `logits` itself.
    pub gradient: Matrix,
    /// The forward's definition of the loss.
    pub loss_options: LossOptions,
    /// The forward's class weights.
    pub class_weights: Option<Array>,
    /// The gradient of the loss: one f32, or M. It is 1 if absent.
    pub upstream: Option<Array>,
    /// Says that `gradient` already holds the result for an upstream gradient of 1, as the forward
    /// leaves it. Where `upstream` turns out to be 1, the row is then neither read nor written.
    pub holds_unit_gradient: bool,
    /// [`workspace_bytes`](super::Operation::workspace_bytes) of memory, aligned to 4 bytes.
    pub workspace: Option<Array>,
    /// How to use the GPU.
    pub options: LaunchOptions,
}

impl CrossEntropyBackward {
    /// The gradient of the mean loss.
    #[inline]
    pub fn new(logits: Matrix, targets: Array, lse: Array, gradient: Matrix) -> Self {
        Self {
            logits,
            targets,
            lse,
            gradient,
            loss_options: LossOptions::default(),
            class_weights: None,
            upstream: None,
            holds_unit_gradient: false,
            workspace: None,
            options: LaunchOptions::default(),
        }
    }
}
