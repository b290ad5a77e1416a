//! The builders of the log-probabilities. Their optional operands come from the declarations in `raw`.

pub use super::settings::ProbabilityOptions;

use super::raw;
use crate::safe::{Borrows, Call};
use rowfuse_runtime::{Element, View, ViewMut};

/// Each row's log-probability of its target, and if asked its entropy and top-1 flag.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let logits = Buffer::from_slice(&stream, &[3f32.ln(), 0.0])?;
/// let targets = Buffer::from_slice(&stream, &[0i64])?;
/// let [mut log_prob, mut entropy, mut peak, mut log_sum] = [(); 4].map(|()| Buffer::zeros(&stream, 1).unwrap());
///
/// LogProbs::new(logits.view([1, 2])?, &targets, &mut log_prob)
///     .entropy(&mut entropy)
///     .peak(&mut peak)
///     .log_sum(&mut log_sum)
///     .launch(&stream)?;
/// assert!((log_prob.to_vec(&stream)?[0] - 0.75f32.ln()).abs() < 1e-6);
///
/// let (one, mut gradient) = (Buffer::from_slice(&stream, &[1.0])?, Buffer::zeros(&stream, 2)?);
/// let saved = [&log_prob, &entropy, &peak, &log_sum];
/// LogProbsBackward::new(logits.view([1, 2])?, &targets, saved, gradient.view_mut([1, 2])?)
///     .dlog_prob(&one)
///     .launch(&stream)?;
/// assert!((gradient.to_vec(&stream)?[1] + 0.25).abs() < 1e-6);
/// # Ok::<(), Error>(())
/// ```
pub type LogProbs<'a> = Call<'a, raw::LogProbs>;

impl<'a> LogProbs<'a> {
    /// `logits` are f32, f16 or bf16, and `targets` are M class indices, i32 or i64.
    pub fn new<T: Element, Index: Element>(
        logits: View<'a, T>,
        targets: impl Into<View<'a, Index>>,
        log_prob: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        let mut borrows = Borrows::on(logits.device());
        let raw = raw::LogProbs::new(
            borrows.add("logits", logits),
            borrows.add("targets", targets),
            borrows.add::<f32, _>("log_prob", log_prob.into()),
        );
        Self { raw, borrows }
    }
}

/// The gradient of [`LogProbs`], whose example shows it.
pub type LogProbsBackward<'a> = Call<'a, raw::LogProbsBackward>;

impl<'a> LogProbsBackward<'a> {
    /// `saved` is the forward's `log_prob`, `entropy`, `peak` and `log_sum`.
    pub fn new<T: Element, Index: Element>(
        logits: View<'a, T>,
        targets: impl Into<View<'a, Index>>,
        saved: [impl Into<View<'a, f32>>; 4],
        gradient: ViewMut<'a, T>,
    ) -> Self {
        let (mut borrows, [log_prob, entropy, peak, log_sum]) =
            (Borrows::on(logits.device()), saved);
        let raw = raw::LogProbsBackward::new(
            borrows.add("logits", logits),
            borrows.add("targets", targets),
            borrows.add("log_prob", log_prob),
            borrows.add("entropy", entropy),
            borrows.add("peak", peak),
            borrows.add("log_sum", log_sum),
            borrows.add::<T, _>("gradient", gradient),
        );
        Self { raw, borrows }
    }
}
