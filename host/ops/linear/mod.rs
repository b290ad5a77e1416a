//! A matrix product with a bias. The result has M rows of N columns, and the sums run over K.

mod checks;
mod launch;
pub mod raw;
pub mod safe;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
pub(crate) use {
    checks::*,
    launch::{Extras, joined},
};

pub static OPERATIONS: &[Named] = &[Named::of::<raw::Linear>(
    gpu_kernels::linear::entries::MODULES,
)];
