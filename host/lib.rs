//! RMSNorm, LayerNorm and cross-entropy for NVIDIA GPUs, written in Rust.
#![warn(missing_docs)]

mod backend;
mod buffer;
mod device;
mod dtype;
mod error;
mod ops;
mod options;
mod plan;
pub mod raw;
mod safe;
mod stream;
pub mod tune;

// These serve the `rowfuse` program and this package's tests, and may change in any release.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod bench;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod check;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod reference;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod results;
#[doc(hidden)]
pub mod timing;

pub use buffer::Buffer;
pub use device::{Architecture, Device, DeviceInfo};
pub use dtype::{DType, E4M3, E5M2, Element};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use options::{LaunchOptions, LossOptions, Norm, Reduction, Rounding, Schedule};
pub use plan::Plan;
pub use safe::*;
pub use stream::Stream;
