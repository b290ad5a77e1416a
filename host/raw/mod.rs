//! The unsafe interface, on raw device addresses, for frameworks that own their memory.
//!
//! An operation is a struct: `new` takes what it must have, and the public fields hold the rest.
//! [`Operation::launch`] checks all that can be checked without touching device memory.
//!
//! An output may be the very same memory as an input where its field says so. It may also
//! interleave with other operands that have the same strides, as slices of a QKV buffer do. Any
//! other overlap is an error.

mod cross_entropy;
mod norm;
mod operand;

pub use cross_entropy::{CrossEntropy, CrossEntropyBackward};
pub use norm::{NormBackward, NormForward};
pub use operand::{Array, Matrix};

use crate::{Device, Plan, Result, Stream, ops};

/// What every operation can do.
pub trait Operation: ops::Kernels {
    /// The plan that [`launch`](Self::launch) would use.
    fn plan(&self, device: &Device) -> Result<Plan> {
        ops::plan(self, device)
    }

    /// The bytes of workspace that the operation needs, with its present operands and options.
    /// Its contents do not matter, and calls on one stream may share it.
    fn workspace_bytes(&self, device: &Device) -> Result<usize> {
        ops::workspace_bytes(self, device)
    }

    /// Checks the arguments and queues the kernels. It neither allocates nor synchronises.
    ///
    /// # Safety
    /// Until the stream has run the kernels, every operand is live memory of the stream's device,
    /// nothing else writes to it, and nothing else reads an output.
    unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller makes the same promises.
        unsafe { ops::launch(self, stream) }
    }
}

impl Operation for NormForward {}
impl Operation for NormBackward {}
impl Operation for CrossEntropy {}
impl Operation for CrossEntropyBackward {}
