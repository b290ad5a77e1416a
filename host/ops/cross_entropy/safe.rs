//! The losses' builders. Their optional operands and settings come from the declarations in `raw`.

pub use super::{
    settings::{LossOptions, Reduction},
    shard::ClassShard,
};

use super::raw;
use crate::safe::{Borrows, Call};
use rowfuse_runtime::{Element, View, ViewMut};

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
        let mut borrows = Borrows::on(logits.device());
        let raw = raw::CrossEntropy::new(
            borrows.add("logits", logits),
            borrows.add("targets", targets),
            borrows.add::<f32, _>("loss", loss.into()),
        );
        Self { raw, borrows }
    }

    /// The loss, with the gradient written over the logits.
    pub fn in_place<T: Element, Index: Element>(
        logits: ViewMut<'a, T>,
        targets: impl Into<View<'a, Index>>,
        loss: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        let mut call = Self::new::<T, Index>(logits.into(), targets, loss);
        call.raw.gradient = Some(call.raw.logits);
        call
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
        Self::of(logits, targets.into(), lse.into(), gradient.into())
    }

    /// Writes the gradient over the logits.
    pub fn in_place<T: Element, Index: Element>(
        logits: ViewMut<'a, T>,
        targets: impl Into<View<'a, Index>>,
        lse: impl Into<View<'a, f32>>,
    ) -> Self {
        let logits = View::<T>::from(logits);
        Self::of(logits, targets.into(), lse.into(), logits)
    }

    fn of<T: Element, Index: Element>(
        logits: View<'a, T>,
        targets: View<'a, Index>,
        lse: View<'a, f32>,
        gradient: View<'a, T>,
    ) -> Self {
        let mut borrows = Borrows::on(logits.device());
        let raw = raw::CrossEntropyBackward::new(
            borrows.add("logits", logits),
            borrows.add("targets", targets),
            borrows.add("lse", lse),
            borrows.add("gradient", gradient),
        );
        Self { raw, borrows }
    }
}
