//! The builders of a head.

use super::raw;
use crate::safe::{Borrows, Call};
use rowfuse_runtime::{Element, View, ViewMut, bf16};
use serde::Deserialize;

/// The settings that every head has.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct HeadOptions {
    /// Multiplies the logits, before any softcap. It is 1 by default.
    pub logit_scale: f32,
    /// The tokens whose logits are held at once, which is rounded up to a multiple of 64. It changes
    /// only rounding, time and the workspace.
    pub chunk_rows: Option<usize>,
}

impl Default for HeadOptions {
    fn default() -> Self {
        Self {
            logit_scale: 1.0,
            chunk_rows: None,
        }
    }
}

/// The output projection with its loss, and the gradients of both.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// // Two tokens of width 8, of which one is ignored, and four classes that are all alike.
/// let (input, weight) = (Buffer::from_slice(&stream, &[bf16::ONE; 16])?, Buffer::<bf16>::zeros(&stream, 32)?);
/// let targets = Buffer::from_slice(&stream, &[-100, 1])?;
/// let (mut loss, mut dweight) = (Buffer::zeros(&stream, 1)?, Buffer::<f32>::zeros(&stream, 32)?);
/// let call = LinearCrossEntropy::new(input.view([2, 8])?, weight.view([4, 8])?, &targets, &mut loss)
///     .dweight(dweight.view_mut([4, 8])?);
/// let mut workspace = Buffer::<u8>::zeros(&stream, call.workspace_bytes()?)?;
/// call.workspace(&mut workspace).launch(&stream)?;
/// assert!((loss.to_vec(&stream)?[0] - 4f32.ln()).abs() < 1e-5);
/// assert_eq!(dweight.to_vec(&stream)?[7..9], [0.25, -0.75]);
/// # Ok::<(), Error>(())
/// ```
pub type LinearCrossEntropy<'a> = Call<'a, raw::LinearCrossEntropy>;

impl<'a> LinearCrossEntropy<'a> {
    /// `input` and `weight` are f16 or bf16, and `targets` are i32 or i64.
    pub fn new<T: Element, I: Element>(
        input: View<'a, T>,
        weight: View<'a, T>,
        targets: impl Into<View<'a, I>>,
        loss: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        let mut borrows = Borrows::on(input.device());
        let raw = raw::LinearCrossEntropy::new(
            borrows.add("input", input),
            borrows.add("weight", weight),
            borrows.add("targets", targets),
            borrows.add::<f32, _>("loss", loss.into()),
        );
        Self { raw, borrows }
    }
}

/// The output projection with each target's log-probability, on Hopper. It stores no logit.
pub type LinearLogProbs<'a> = Call<'a, raw::LinearLogProbs>;

impl<'a> LinearLogProbs<'a> {
    /// `targets` are i32 or i64.
    pub fn new<I: Element>(
        input: View<'a, bf16>,
        weight: View<'a, bf16>,
        targets: impl Into<View<'a, I>>,
        log_prob: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        let mut borrows = Borrows::on(input.device());
        let raw = raw::LinearLogProbs::new(
            borrows.add("input", input),
            borrows.add("weight", weight),
            borrows.add("targets", targets),
            borrows.add::<f32, _>("log_prob", log_prob.into()),
        );
        Self { raw, borrows }
    }
}

/// The gradients of [`LinearLogProbs`].
pub type LinearLogProbsBackward<'a> = Call<'a, raw::LinearLogProbsBackward>;

impl<'a> LinearLogProbsBackward<'a> {
    /// The last four are the forward's results of those names.
    pub fn new<I: Element>(
        input: View<'a, bf16>,
        weight: View<'a, bf16>,
        targets: impl Into<View<'a, I>>,
        [log_prob, entropy, peak, log_sum]: [View<'a, f32>; 4],
    ) -> Self {
        let mut borrows = Borrows::on(input.device());
        let raw = raw::LinearLogProbsBackward::new(
            borrows.add("input", input),
            borrows.add("weight", weight),
            borrows.add("targets", targets),
            borrows.add("log_prob", log_prob),
            borrows.add("entropy", entropy),
            borrows.add("peak", peak),
            borrows.add("log_sum", log_sum),
        );
        Self { raw, borrows }
    }
}

/// The output projections of a student and a teacher, with each token's divergence, on Hopper.
pub type LinearDivergence<'a> = Call<'a, raw::LinearDivergence>;

impl<'a> LinearDivergence<'a> {
    /// Each side is an input and a weight.
    pub fn new(
        [input, weight]: [View<'a, bf16>; 2],
        [teacher_input, teacher_weight]: [View<'a, bf16>; 2],
        divergence: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        let mut borrows = Borrows::on(input.device());
        let raw = raw::LinearDivergence::new(
            borrows.add("input", input),
            borrows.add("weight", weight),
            borrows.add("teacher_input", teacher_input),
            borrows.add("teacher_weight", teacher_weight),
            borrows.add::<f32, _>("divergence", divergence.into()),
        );
        Self { raw, borrows }
    }
}
