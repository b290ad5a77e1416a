//! The softmax as an operation: its operands, its profile and its launch.

use super::shape;
use crate::{
    Result, Stream,
    raw::{Array, Matrix, Operation},
};
use rowfuse_ops::{Kernels, Launch, Profile, Survey, operation, plan::Work};
use tool_kernels::guide::{SOFTMAX, softmax::Args};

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

/// Queues the softmax of each `columns` elements of `x`, which is f32, f16 or bf16.
///
/// # Safety
/// As for [`Operation::launch`].
pub unsafe fn softmax(stream: &Stream, x: Array, y: Array, columns: usize) -> Result<()> {
    let (rows, _) = shape(x, y, columns)?;
    let [x, y] = [x, y].map(|it| Matrix::new(it.address, it.dtype, rows as usize, columns));
    // SAFETY: the caller makes the same promise.
    unsafe { Softmax::new(x, y).launch(stream) }
}
