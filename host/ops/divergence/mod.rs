//! The divergences of distillation. There are M rows of N classes.

mod launch;
pub mod raw;
pub mod safe;
mod settings;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
use gpu_kernels::divergence::entries::MODULES;

pub static OPERATIONS: &[Named] = &[Named::of::<raw::Divergence>(MODULES)];
