//! The softmax as an operation. The declaration gives it checked arguments, strides and a plan.

use kernels::softmax::{Args, SOFTMAX};
use rowfuse_ops::{Kernels, Launch, Operation, Profile, Survey, operation, plan::Work};
use rowfuse_runtime::{Element, Matrix, Result, Stream, View, ViewMut};

operation! {
    pub struct Softmax as it {
        required {
            x: Matrix = Read(Rows, Element).leader().in_place();
            y: Matrix = Write(Rows, Element).in_place();
        }
        optional {}
    }
}

// SAFETY: the body stashes x.
unsafe impl Kernels for Softmax {
    fn profile(&self, _: &Survey) -> Profile {
        Profile::of(Work::Exponential)
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let args = Args {
            tiling: launch.tiling(),
            x: launch.views.rows(self.x),
            y: launch.views.rows(self.y),
        };
        // SAFETY: these are the launch's own tiling and views.
        unsafe { launch.main(&SOFTMAX, args) }
    }
}

/// Queues the softmax of each row of `x`.
pub fn softmax<T: Element>(stream: &Stream, x: View<T>, y: ViewMut<T>) -> Result<()> {
    let y = View::from(y);
    assert!(x.device() == stream.device() && y.device() == stream.device());
    // SAFETY: the views borrow live buffers of this device, and freeing one waits for the kernel.
    unsafe { Softmax::new(x.as_raw(), y.as_raw()).launch(stream) }
}
