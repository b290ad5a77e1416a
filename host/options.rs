//! The settings that the safe and the raw calls share.

use crate::Plan;
use serde::{Deserialize, Serialize};

/// Which normalisation to apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Norm {
    /// Divides by the root mean square.
    Rms,
    /// Subtracts the mean, and divides by the standard deviation.
    Layer,
}

/// Where a norm rounds to x's type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// Once, at the end.
    #[default]
    Single,
    /// Also before the weight is applied, as Hugging Face's Llama does.
    Llama,
}

/// How rows are handed to threads. It changes the speed, not the meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// The fastest for the shape.
    #[default]
    Auto,
    /// Part of a warp, a block or a cluster for each row.
    Tiled,
    /// As `Tiled`, with computed addresses: it takes any column stride, and a list of rows.
    Gather,
    /// A grid the size of the GPU, whose blocks keep the weight and fetch rows ahead.
    Persistent,
}

/// How the losses of the rows are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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
#[derive(Clone, Copy, Debug, PartialEq)]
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

/// How an operation uses the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LaunchOptions {
    /// The schedule of a norm's forward. Other operations ignore this.
    pub schedule: Schedule,
    /// Makes the bits of a row's result independent of the number of rows and of its place in them.
    pub batch_invariant: bool,
    /// The number of multiprocessors to leave free, for example for communication kernels.
    pub sm_margin: u32,
    /// A plan to use in place of the default one, such as the winner of autotuning.
    pub plan: Option<Plan>,
}

impl Rounding {
    pub(crate) fn for_kernel(self) -> gpu_kernels::norm::Rounding {
        match self {
            Self::Single => gpu_kernels::norm::Rounding::Single,
            Self::Llama => gpu_kernels::norm::Rounding::Llama,
        }
    }
}
