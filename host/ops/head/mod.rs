//! The output projection with its softmax. There are M tokens of width K, and N classes.

mod divergence;
mod log_probs;
mod loss;
pub mod raw;
pub mod safe;
#[cfg(feature = "cli")]
pub mod spec;
mod sweep;

use crate::Named;
use gpu_kernels::head::MODULES;

pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::LinearCrossEntropy>(MODULES),
    Named::of::<raw::LinearLogProbs>(MODULES),
    Named::of::<raw::LinearLogProbsBackward>(MODULES),
    Named::of::<raw::LinearDivergence>(MODULES),
];
