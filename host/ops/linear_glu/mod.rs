//! A gated unit with the products on either side of it. There are M rows, and N gates in each.

mod launch;
pub mod raw;
pub mod safe;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
use gpu_kernels::linear_glu::MODULES;
pub(crate) use launch::Grouping;

pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::LinearGlu>(MODULES),
    Named::of::<raw::LinearGluBackward>(MODULES),
];
