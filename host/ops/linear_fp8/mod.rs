//! A matrix product in FP8, and the casts that make its factors.

mod casts;
mod factor;
mod product;
pub mod raw;
pub mod safe;
#[cfg(feature = "cli")]
pub mod spec;

use crate::Named;
use gpu_kernels::cast_fp8::MODULES;
pub(crate) use {casts::Casting, factor::Factor};

// The product's entries are among those of `linear`.
pub static OPERATIONS: &[Named] = &[
    Named::of::<raw::LinearFp8>(&[]),
    Named::of::<raw::CastFp8>(MODULES),
    Named::of::<raw::GluBackwardFp8>(MODULES),
];
