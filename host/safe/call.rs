//! What the four operations share.

use super::{View, ViewMut};
use crate::raw::{Array, Matrix, Operation};
use crate::{Device, Element, Error, Plan, Result, Stream};

/// An operation, with its operands borrowed for `'a`. It is built as a
/// [`NormForward`](super::NormForward), a [`NormBackward`](super::NormBackward), a
/// [`CrossEntropy`](super::CrossEntropy) or a
/// [`CrossEntropyBackward`](super::CrossEntropyBackward).
///
/// Building one never fails and never allocates. A bad argument is reported by the methods that
/// return a `Result`.
#[derive(Debug)]
#[must_use = "nothing runs until `launch` is called"]
pub struct Call<'a, Op> {
    /// All of its operands have passed through `operands`.
    pub(super) raw: Op,
    pub(super) operands: Operands<'a>,
}

impl<Op: Operation> Call<'_, Op> {
    /// Checks the arguments and queues the kernels. It neither allocates nor waits, and may be
    /// called again and again.
    ///
    /// The kernels run in order with this stream's other work, but not with another stream's.
    /// Synchronise this one before you use the buffers on another.
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        let raw = self.as_raw()?;
        if stream.device() != self.operands.device {
            let reason = "it belongs to another device than the operands";
            return Err(Error::invalid("stream", reason));
        }
        // SAFETY: every operand lies in a buffer of this device, and the outputs are borrowed
        // exclusively. Later work on this stream comes after the kernels, and freeing a buffer
        // waits for them. Work on another stream can garble values, but every bit pattern is a
        // valid element, and the kernels check each index that they read.
        unsafe { raw.launch(stream) }
    }

    /// The bytes of workspace that the operation needs, with its present operands and options.
    pub fn workspace_bytes(&self) -> Result<usize> {
        self.as_raw()?.workspace_bytes(self.operands.device)
    }

    /// The plan that [`launch`](Self::launch) would use.
    pub fn plan(&self) -> Result<Plan> {
        self.as_raw()?.plan(self.operands.device)
    }

    /// The same operation in the raw interface, which is what the [tuner](crate::tune) takes.
    pub fn as_raw(&self) -> Result<&Op> {
        match self.operands.first_error {
            Some((argument, reason)) => Err(Error::invalid(argument, reason)),
            None => Ok(&self.raw),
        }
    }
}

/// Turns views into raw operands, and remembers the first that is unfit.
#[derive(Debug)]
pub(super) struct Operands<'a> {
    device: &'a Device,
    /// The argument and the reason. With nothing to drop, a builder is cheap to move.
    first_error: Option<(&'static str, &'static str)>,
}

impl<'a> Operands<'a> {
    /// For an operation on the device of its first operand.
    pub fn beside<T>(first: &View<'a, T>) -> Self {
        Self {
            device: first.device,
            first_error: None,
        }
    }

    #[inline(always)]
    pub fn matrix<T>(&mut self, argument: &'static str, view: View<'a, T>) -> Matrix {
        if view.device != self.device {
            self.refuse(argument, "it is on another device than the first operand");
        }
        view.matrix
    }

    #[inline(always)]
    pub fn matrix_mut<T>(&mut self, argument: &'static str, view: ViewMut<'a, T>) -> Matrix {
        self.matrix(argument, view.0)
    }

    #[inline(always)]
    pub fn array<T: Element>(&mut self, argument: &'static str, view: View<'a, T>) -> Array {
        self.matrix(argument, view);
        view.as_array().unwrap_or_else(|| {
            self.refuse(argument, "its elements must be consecutive");
            Array::new(0, T::DTYPE, 0)
        })
    }

    #[inline(always)]
    pub fn array_mut<T: Element>(&mut self, argument: &'static str, view: ViewMut<'a, T>) -> Array {
        self.array(argument, view.0)
    }

    fn refuse(&mut self, argument: &'static str, reason: &'static str) {
        self.first_error.get_or_insert((argument, reason));
    }
}
