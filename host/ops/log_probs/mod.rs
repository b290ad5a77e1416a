//! Log-probabilities and entropy. There are M rows of N classes.

mod launch;
pub mod raw;
pub mod safe;
mod settings;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
use gpu_kernels::log_probs::entries::MODULES;

pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::LogProbs>(MODULES),
    Named::of::<raw::LogProbsBackward>(MODULES),
];
