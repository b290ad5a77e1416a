//! Launches the softmax: check the arguments, choose a plan, fill the kernel's arguments.

use super::shape;
use crate::{
    DType, Error, LaunchOptions, Result, Stream,
    plan::{self, Placement, Problem, Task},
    raw::Array,
};
use gpu_kernels::{
    guide::{SOFTMAX, softmax::Args},
    row::{Format, Framing, Rows, Shape},
};

/// Queues the softmax of each `columns` elements of `x`, which is f32, f16 or bf16.
///
/// # Safety
/// Until the stream has run the kernel, `x` and `y` are live memory of its device, aligned to their
/// elements, and nothing else writes to them. They are the same memory, or do not overlap.
pub unsafe fn softmax(stream: &Stream, x: Array, y: Array, columns: usize) -> Result<()> {
    let (rows, columns) = shape(x, y, columns)?;
    if !matches!(x.dtype, DType::F32 | DType::F16 | DType::Bf16) {
        return Err(Error::invalid("x", "it must be f32, f16 or bf16"));
    }

    let row_bytes = u64::from(columns) * x.dtype.size() as u64;
    let framing = match (x.address | y.address | row_bytes) % 16 {
        0 => Framing::Aligned,
        _ => Framing::Shifted,
    };
    // The loss with its gradient also keeps one row and writes one, so its plans suit a softmax.
    let (task, shape) = (Task::Loss { gradient: true }, Shape::new(rows, columns));
    let problem = Problem {
        framing,
        ..Problem::new(task, x.dtype, shape, &LaunchOptions::default())
    };
    let device = stream.device().info();
    let placement = Placement::new(&problem, plan::default_plan(&problem, device), device)
        .map_err(|reason| Error::invalid("plan", reason))?;

    // SAFETY: the caller vouches for the memory, and the placement was made for its shape.
    unsafe {
        let view = |array: Array| {
            Rows::new(
                array.address,
                array.address + (array.len * array.dtype.size()) as u64,
                Format::Native,
                row_bytes as i64,
                0,
            )
        };
        let args = Args {
            layout: placement.layout,
            x: view(x),
            y: view(y),
        };
        stream.launch(&SOFTMAX, x.dtype, &placement.grid, &args)
    }
}
