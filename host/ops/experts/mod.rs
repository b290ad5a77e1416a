//! A layer of gated experts. T tokens of width H each choose K of E experts, which have I gates.

mod backward;
mod forward;
mod fp8;
mod layer;
pub mod raw;
pub mod safe;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
use gpu_kernels::{experts, routing};

// Its products are those of `linear` and `linear_glu`.
pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::Experts>(routing::MODULES),
    Named::of::<raw::ExpertsBackward>(experts::MODULES),
];
