//! What every operation's builder has.

use rowfuse_ops::{Operation, Plan};
use rowfuse_runtime::{Array, Device, Element, Error, Matrix, Result, Stream, View};

/// An operation, with its operands borrowed for `'a`. Each has an alias with its own `new`, such as
/// [`NormForward`](crate::NormForward).
///
/// Building one never fails and never allocates. A bad argument is reported by the methods that
/// return a `Result`.
#[derive(Debug)]
#[must_use = "nothing runs until `launch` is called"]
pub struct Call<'a, Op> {
    /// All of its operands have passed through `borrows`.
    pub(crate) raw: Op,
    pub(crate) borrows: Borrows<'a>,
}

impl<Op: Operation> Call<'_, Op> {
    /// Checks the arguments and queues the kernels. Once they are loaded it neither allocates nor
    /// waits, and it may be called again and again.
    ///
    /// The kernels run in order with this stream's other work, but not with another stream's.
    /// Synchronise this one before you use the buffers on another.
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        let raw = self.as_raw()?;
        if stream.device() != self.borrows.device {
            let reason = "it belongs to another device than the operands";
            return Err(Error::invalid("stream", reason));
        }
        // SAFETY: every operand lies in a buffer of this device, and the outputs are borrowed
        // exclusively. Later work on this stream comes after the kernels, and freeing a buffer
        // waits for them. Work on another stream can garble values, but every bit pattern is a
        // valid element, and the kernels check each index that they read.
        unsafe { raw.launch(stream) }
    }

    /// Has the driver compile the kernels now, which the first [`launch`](Self::launch) would otherwise.
    pub fn preload(&self) -> Result<()> {
        self.as_raw()?.preload(self.borrows.device)
    }

    /// The bytes of workspace that the operation needs, with its present operands and options.
    pub fn workspace_bytes(&self) -> Result<usize> {
        self.as_raw()?.workspace_bytes(self.borrows.device)
    }

    /// The plan that [`launch`](Self::launch) would use.
    pub fn plan(&self) -> Result<Plan> {
        self.as_raw()?.plan(self.borrows.device)
    }

    /// The same operation in the raw interface, which is what the [tuner](crate::tune) takes.
    pub fn as_raw(&self) -> Result<&Op> {
        match self.borrows.first_error {
            Some((argument, reason)) => Err(Error::invalid(argument, reason)),
            None => Ok(&self.raw),
        }
    }
}

/// Turns views into raw operands, and remembers the first that is unfit.
#[derive(Debug)]
pub(crate) struct Borrows<'a> {
    device: &'a Device,
    /// The argument and the reason. With nothing to drop, a builder is cheap to move.
    first_error: Option<(&'static str, &'static str)>,
}

impl<'a> Borrows<'a> {
    /// `device` is that of the first operand.
    pub fn on(device: &'a Device) -> Self {
        Self {
            device,
            first_error: None,
        }
    }

    /// An output must come from a `ViewMut`.
    #[inline(always)]
    pub fn add<T: Element, R: Raw>(
        &mut self,
        argument: &'static str,
        view: impl Into<View<'a, T>>,
    ) -> R {
        let view = view.into();
        if view.device() != self.device {
            self.refuse(argument, "it is on another device than the first operand");
        }
        R::of(&view).unwrap_or_else(|stand_in| {
            self.refuse(argument, "its elements must be consecutive");
            stand_in
        })
    }

    fn refuse(&mut self, argument: &'static str, reason: &'static str) {
        self.first_error.get_or_insert((argument, reason));
    }
}

/// An operand of the raw interface.
pub(crate) trait Raw: Sized {
    /// The error is an empty operand, for a view that cannot be one of these.
    fn of<T: Element>(view: &View<T>) -> Result<Self, Self>;
}

impl Raw for Matrix {
    #[inline(always)]
    fn of<T: Element>(view: &View<T>) -> Result<Self, Self> {
        Ok(view.as_raw())
    }
}

impl Raw for Array {
    #[inline(always)]
    fn of<T: Element>(view: &View<T>) -> Result<Self, Self> {
        view.as_array().ok_or(Self::new(0, T::DTYPE, 0))
    }
}
