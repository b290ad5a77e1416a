//! The settings of a loss.

use serde::Deserialize;

/// How the losses of the rows are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reduction {
    /// One loss for each row.
    None,
    /// Their sum.
    Sum,
    /// Their sum, divided by the total class weight of the valid targets.
    #[default]
    Mean,
}

/// The definition of a cross-entropy loss. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LossOptions {
    /// How the losses of the rows are combined.
    pub reduction: Reduction,
    /// A row with this target has no loss and no gradient.
    pub ignore_index: i64,
    /// The share of the target, from 0 to 1, that is spread over all classes.
    pub label_smoothing: f32,
    /// Adds `z_loss * lse^2` to the loss of each valid row.
    pub z_loss: f32,
    /// Replaces each logit by `cap * tanh(logit / cap)` first.
    pub softcap: Option<f32>,
    /// Makes a mean over no valid target 0, not NaN.
    pub empty_mean_is_zero: bool,
}

impl Default for LossOptions {
    fn default() -> Self {
        Self {
            reduction: Reduction::Mean,
            ignore_index: -100,
            label_smoothing: 0.0,
            z_loss: 0.0,
            softcap: None,
            empty_mean_is_zero: false,
        }
    }
}
