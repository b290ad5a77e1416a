//! Rotary position embedding. There are M heads of N columns, and a token has several heads.

mod backward;
mod forward;
pub mod raw;
pub mod safe;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
use gpu_kernels::{fused_backward, rope::entries::MODULES};

pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::Rope>(MODULES),
    Named::of::<raw::RopeBackward>(fused_backward::MODULES),
];
