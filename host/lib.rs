//! RMSNorm, LayerNorm and cross-entropy for NVIDIA GPUs, written in Rust.
//!
//! Open a [`Device`], make a [`Stream`] and some [`Buffer`]s, then build an operation on views of
//! them and launch it:
//!
//! ```
//! use rowfuse::{Architecture, Buffer, Device, Norm, NormForward, Stream, bf16};
//!
//! // On a GPU: `Device::cuda(0)?`.
//! let device = Device::simulator(Architecture::Sm90, 0);
//! let stream = Stream::new(&device)?;
//! let x = Buffer::from_slice(&stream, &[2.0, -2.0, 5.0, 5.0].map(bf16::from_f32))?;
//! let weight = Buffer::from_slice(&stream, &[1.0f32, 3.0])?;
//! let mut y = Buffer::<bf16>::zeros(&stream, 4)?;
//!
//! NormForward::new(Norm::Rms, x.view([2, 2])?, y.view_mut([2, 2])?, 1e-6)
//!     .weight(&weight)
//!     .launch(&stream)?;
//!
//! assert_eq!(y.to_vec(&stream)?, [1.0, -3.0, 1.0, 3.0].map(bf16::from_f32));
//! # Ok::<(), rowfuse::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Normalise rows, with a residual or FP8 output if need be | [`NormForward`], [`NormBackward`] |
//! | Get a loss and its gradient | [`CrossEntropy`], [`CrossEntropyBackward`] |
//! | Work on strided rows, or on the heads of a QKV buffer | [`Layout`] |
//! | Pass memory and streams that another library owns | [`raw`] |
//! | Search for the fastest plan | [`tune`] |
//!
//! A launch checks its arguments, queues its kernels and returns. It never allocates or waits, so a
//! CUDA graph can capture it, and the same input gives the same bits on every run.
//!
//! # Features
//! Both are on by default, and a program that only calls the kernels needs neither.
//! - `sim` adds `Device::simulator`, which runs the kernels on the CPU.
//! - `cli` builds the `rowfuse` program.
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
pub mod guide;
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
