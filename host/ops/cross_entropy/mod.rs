//! Cross-entropy. There are M rows of N classes.

mod launch;
pub mod raw;
pub mod safe;
mod settings;
mod shard;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
use gpu_kernels::cross_entropy::entries::MODULES;

pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::CrossEntropy>(MODULES),
    Named::of::<raw::CrossEntropyBackward>(MODULES),
];
