//! RMSNorm and LayerNorm. There are M rows of N columns.

mod backward;
mod forward;
pub mod raw;
pub mod safe;
mod settings;
#[cfg(feature = "cli")]
pub mod spec;

pub(super) use settings::{check_saved_mean, weighting};

use crate::Named;
use gpu_kernels::norm::entries::MODULES;

pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::NormForward>(MODULES),
    Named::of::<raw::NormBackward>(MODULES),
];
