//! Norms, losses, gates, rotary embeddings and matrix products for NVIDIA GPUs, written in Rust.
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
//! | Get log-probabilities and entropy | [`LogProbs`], [`LogProbsBackward`] |
//! | Distil from a teacher's logits | [`Divergence`] |
//! | Multiply matrices, or gate two products | [`Linear`], [`LinearGlu`], [`LinearGluBackward`] |
//! | Multiply in FP8 | [`CastFp8`], [`LinearFp8`], [`GluBackwardFp8`] |
//! | Get a loss or log-probabilities from hidden states | [`LinearCrossEntropy`], [`LinearLogProbs`] |
//! | Run a layer of experts | [`Experts`], [`ExpertsBackward`] |
//! | Work on strided rows, or on the heads of a QKV buffer | [`Layout`] |
//! | Pass memory and streams that another library owns | [`raw`] |
//! | Search for the fastest plan | [`tune`] |
//!
//! A launch checks its arguments, queues its kernels and returns. The first has the driver compile
//! them, unless [`Call::preload`] has. From then on it never allocates or waits, so a CUDA graph can
//! capture it. The same input gives the same bits on every run.
//!
//! # Features
//! Both are on by default, and a program that only calls the kernels needs neither.
//! - `sim` adds `Device::simulator`, which runs the kernels on the CPU.
//! - `cli` builds the `rowfuse` program.
#![warn(missing_docs)]

mod catalog;
mod named;
mod ops;
mod safe;
#[cfg(feature = "cli")]
#[allow(missing_docs)]
mod spec;
#[cfg(feature = "cli")]
#[allow(missing_docs)]
mod tools;

rowfuse_device::embed_ptx!("gpu-kernels");

/// A digest of all the PTX. It changes whenever a kernel does.
const BUILD: &str = env!("ROWFUSE_KERNEL_BUILD");

pub use catalog::safe::*;
pub use rowfuse_ops::{LaunchOptions, Plan, Schedule};
pub use rowfuse_runtime::{
    Architecture, Buffer, DType, Device, DeviceInfo, E4M3, E5M2, Element, Error, Layout, Result,
    Stream, View, ViewMut, bf16, f16,
};
pub use safe::Call;

pub mod raw {
    //! The unsafe interface, on raw device addresses, for frameworks that own their memory.
    //!
    //! An operation is a struct: `new` takes what it must have, and the public fields hold the rest.
    //! [`Operation::launch`] checks all that can be checked without touching device memory.
    //!
    //! An output may be the very same memory as an input where its field says so. It may also
    //! interleave with other operands that have the same strides, as slices of a QKV buffer do. Any
    //! other overlap is an error.

    pub use crate::catalog::raw::*;
    pub use rowfuse_ops::Operation;
    pub use rowfuse_runtime::{Array, Matrix};
}

pub mod tune {
    //! Autotuning: time the legal [`Plan`](crate::Plan)s of an operation, and remember the fastest.
    //!
    //! Nothing is tuned unless you ask. Put the plan in the operation's options before you size its
    //! workspace, since plans differ in how much they need.
    //!
    //! ```no_run
    //! use rowfuse::{Buffer, DType, Device, Norm, Stream, bf16, tune::Tuner};
    //! use rowfuse::raw::{Matrix, NormForward, Operation};
    //!
    //! let stream = Stream::new(&Device::cuda(0)?)?;
    //! let buffer = Buffer::<bf16>::zeros(&stream, 8192 * 4096)?;
    //! let x = Matrix::new(buffer.as_raw().address, DType::Bf16, 8192, 4096);
    //! let mut forward = NormForward::new(Norm::Rms, x, x, 1e-6);
    //!
    //! forward.options.plan = Some(Tuner::new().plan(&forward, &stream)?);
    //! // SAFETY: `buffer` outlives the kernel, and nothing else uses it.
    //! unsafe { forward.launch(&stream)? };
    //! stream.synchronize()?;
    //! # Ok::<(), rowfuse::Error>(())
    //! ```

    pub use rowfuse_ops::tune::*;
}

// These serve the Python package, the program, the tests and the examples, and may change in any release.
#[doc(hidden)]
pub use rowfuse_runtime::timing;
#[doc(hidden)]
pub use {catalog::operations, named::Named};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use {
    spec::reference,
    tools::{bench, check, cli, guide, results},
};
