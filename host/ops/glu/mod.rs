//! Gated linear units. There are M rows of N columns.

mod launch;
pub mod raw;
pub mod safe;
mod settings;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
use gpu_kernels::glu::entries::MODULES;

pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::Glu>(MODULES),
    Named::of::<raw::GluBackward>(MODULES),
];
