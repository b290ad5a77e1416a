//! The settings that every operation has.

use crate::Plan;
use serde::{Deserialize, Serialize};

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

/// How an operation uses the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LaunchOptions {
    /// The schedule of an operation that has several, as a norm's forward does. Others ignore this.
    pub schedule: Schedule,
    /// Makes the bits of a row's result independent of the number of rows and of its place in them.
    pub batch_invariant: bool,
    /// The number of multiprocessors to leave free, for example for communication kernels.
    pub sm_margin: u32,
    /// A plan to use in place of the default one, such as the winner of autotuning.
    pub plan: Option<Plan>,
}
