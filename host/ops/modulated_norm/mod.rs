//! Norms with a scale and a shift for each sample. There are M rows of N columns.

mod launch;
pub mod raw;
pub mod safe;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
use gpu_kernels::{fused_backward, modulated_norm::entries::MODULES};

pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::ModulatedNorm>(MODULES),
    Named::of::<raw::ModulatedNormBackward>(fused_backward::MODULES),
];
