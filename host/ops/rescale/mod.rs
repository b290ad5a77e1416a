//! A product with one value on the device. There are M rows of N columns.

pub mod raw;
pub mod safe;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;

pub static OPERATIONS: &[Named] = &[Named::of::<raw::Rescale>(gpu_kernels::rescale::MODULES)];
