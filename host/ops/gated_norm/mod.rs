//! RMSNorm with a gate. There are M rows of N columns.

mod launch;
pub mod raw;
pub mod safe;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
use gpu_kernels::{fused_backward, gated_norm::entries::MODULES};

pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::GatedNorm>(MODULES),
    Named::of::<raw::GatedNormBackward>(fused_backward::MODULES),
];
