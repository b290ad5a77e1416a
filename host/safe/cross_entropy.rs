//! Cross-entropy. There are M rows of N classes.

use super::{Call, View, ViewMut, call::Operands};
use crate::{Element, LaunchOptions, LossOptions, raw};

/// The cross-entropy loss, and if asked also its gradient, in one pass over the logits.
///
/// A target that is neither a class nor the ignored index gives its row a NaN loss and gradient.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let mut logits = Buffer::<f32>::zeros(&stream, 2 * 2)?;
/// let targets = Buffer::from_slice(&stream, &[1i64, -100])?;
/// let mut loss = Buffer::zeros(&stream, 1)?;
///
/// let call = CrossEntropy::in_place(logits.view_mut([2, 2])?, &targets, &mut loss);
/// let mut workspace = Buffer::zeros(&stream, call.workspace_bytes()?)?;
/// call.workspace(&mut workspace).launch(&stream)?;
///
/// // The second row is ignored.
/// assert!((loss.to_vec(&stream)?[0] - 2f32.ln()).abs() < 1e-6);
/// assert_eq!(logits.to_vec(&stream)?, [0.5, -0.5, 0.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
pub type CrossEntropy<'a> = Call<'a, raw::CrossEntropy>;

impl<'a> CrossEntropy<'a> {
    /// The loss alone. `logits` are f32, f16 or bf16, and `targets` are M class indices, i32 or
    /// i64. `loss` has one element, or M with no reduction.
    pub fn new<T: Element, Index: Element>(
        logits: View<'a, T>,
        targets: impl Into<View<'a, Index>>,
        loss: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        let mut operands = Operands::beside(&logits);
        let raw = raw::CrossEntropy::new(
            operands.matrix("logits", logits),
            operands.array("targets", targets.into()),
            operands.array_mut("loss", loss.into()),
        );
        Self { raw, operands }
    }

    /// The loss, with the gradient written over the logits.
    pub fn in_place<T: Element, Index: Element>(
        logits: ViewMut<'a, T>,
        targets: impl Into<View<'a, Index>>,
        loss: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        Self::new(logits.0, targets, loss).gradient(logits)
    }

    /// Defines the loss. The default is PyTorch's, the mean.
    pub fn loss_options(mut self, loss_options: LossOptions) -> Self {
        self.raw.loss_options = loss_options;
        self
    }

    /// Weighs the N classes, in the logits' type or f32.
    pub fn class_weights<T: Element>(mut self, class_weights: impl Into<View<'a, T>>) -> Self {
        self.raw.class_weights = Some(self.operands.array("class_weights", class_weights.into()));
        self
    }

    /// Stores each row's log-sum-exp, which [`CrossEntropyBackward`] needs.
    pub fn lse(mut self, lse: impl Into<ViewMut<'a, f32>>) -> Self {
        self.raw.lse = Some(self.operands.array_mut("lse", lse.into()));
        self
    }

    /// Stores the gradient of the logits, in their type.
    pub fn gradient<T: Element>(mut self, gradient: ViewMut<'a, T>) -> Self {
        self.raw.gradient = Some(self.operands.matrix_mut("gradient", gradient));
        self
    }

    /// Multiplies the gradient by one value, or by M, before it is rounded. A loss scale given here
    /// keeps an f16 gradient from underflow.
    pub fn upstream(mut self, upstream: impl Into<View<'a, f32>>) -> Self {
        self.raw.upstream = Some(self.operands.array("upstream", upstream.into()));
        self
    }

    /// Sets this one value to 1 if a target is out of range. It is never cleared.
    pub fn bad_target(mut self, bad_target: impl Into<ViewMut<'a, i32>>) -> Self {
        self.raw.bad_target = Some(self.operands.array_mut("bad_target", bad_target.into()));
        self
    }

    /// Lends at least [`workspace_bytes`](Call::workspace_bytes) of scratch memory.
    pub fn workspace(mut self, workspace: impl Into<ViewMut<'a, u8>>) -> Self {
        self.raw.workspace = Some(self.operands.array_mut("workspace", workspace.into()));
        self
    }

    /// Sets how the GPU is used.
    pub fn options(mut self, options: LaunchOptions) -> Self {
        self.raw.options = options;
        self
    }
}

/// The gradient of [`CrossEntropy`], from the log-sum-exp that it stored.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let mut logits = Buffer::<bf16>::zeros(&stream, 2)?;
/// let targets = Buffer::from_slice(&stream, &[1i32])?;
/// let lse = Buffer::from_slice(&stream, &[2f32.ln()])?; // from the forward
/// let upstream = Buffer::from_slice(&stream, &[8.0])?;
///
/// let call = CrossEntropyBackward::in_place(logits.view_mut([1, 2])?, &targets, &lse)
///     .upstream(&upstream);
/// let mut workspace = Buffer::zeros(&stream, call.workspace_bytes()?)?;
/// call.workspace(&mut workspace).launch(&stream)?;
///
/// assert_eq!(logits.to_vec(&stream)?, [4.0, -4.0].map(bf16::from_f32));
/// # Ok::<(), Error>(())
/// ```
pub type CrossEntropyBackward<'a> = Call<'a, raw::CrossEntropyBackward>;

impl<'a> CrossEntropyBackward<'a> {
    /// `logits`, `targets` and `lse` are the forward's.
    pub fn new<T: Element, Index: Element>(
        logits: View<'a, T>,
        targets: impl Into<View<'a, Index>>,
        lse: impl Into<View<'a, f32>>,
        gradient: ViewMut<'a, T>,
    ) -> Self {
        let mut operands = Operands::beside(&logits);
        let raw = raw::CrossEntropyBackward::new(
            operands.matrix("logits", logits),
            operands.array("targets", targets.into()),
            operands.array("lse", lse.into()),
            operands.matrix_mut("gradient", gradient),
        );
        Self { raw, operands }
    }

    /// Writes the gradient over the logits.
    pub fn in_place<T: Element, Index: Element>(
        logits: ViewMut<'a, T>,
        targets: impl Into<View<'a, Index>>,
        lse: impl Into<View<'a, f32>>,
    ) -> Self {
        Self::new(logits.0, targets, lse, logits)
    }

    /// Gives the forward's definition of the loss.
    pub fn loss_options(mut self, loss_options: LossOptions) -> Self {
        self.raw.loss_options = loss_options;
        self
    }

    /// Gives the forward's class weights.
    pub fn class_weights<T: Element>(mut self, class_weights: impl Into<View<'a, T>>) -> Self {
        self.raw.class_weights = Some(self.operands.array("class_weights", class_weights.into()));
        self
    }

    /// Gives the gradient of the loss: one value, or M. Without it, that is 1.
    pub fn upstream(mut self, upstream: impl Into<View<'a, f32>>) -> Self {
        self.raw.upstream = Some(self.operands.array("upstream", upstream.into()));
        self
    }

    /// Says that `gradient` already holds the result for an upstream gradient of 1, as the forward
    /// leaves it. Where `upstream` turns out to be 1, the row is then skipped.
    pub fn holds_unit_gradient(mut self, holds_unit_gradient: bool) -> Self {
        self.raw.holds_unit_gradient = holds_unit_gradient;
        self
    }

    /// Lends at least [`workspace_bytes`](Call::workspace_bytes) of scratch memory.
    pub fn workspace(mut self, workspace: impl Into<ViewMut<'a, u8>>) -> Self {
        self.raw.workspace = Some(self.operands.array_mut("workspace", workspace.into()));
        self
    }

    /// Sets how the GPU is used.
    pub fn options(mut self, options: LaunchOptions) -> Self {
        self.raw.options = options;
        self
    }
}
