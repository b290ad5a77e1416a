//! The commonest calls, from their checks to their launch with no Python in between.
//!
//! A small kernel takes less time on the GPU than the general path takes on the host. A shortcut takes
//! only tensors that are of no subclass and need no conversion. Any other call, right or wrong, gets
//! `None` and is left to the general path.

mod norm;
mod rope;

pub use norm::{norm_backward_shortcut, norm_shortcut};
pub use rope::rope_shortcut;

use crate::{
    dlpack::{Memory, Place},
    layout::Dimension,
    torch::{self, Tensor},
};
use pyo3::prelude::*;
use rowfuse::DType;

/// A tensor of no subclass, with strided memory that holds its values as they are.
fn plain<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Tensor<'py>>> {
    let Some(tensor) = Tensor::of_no_subclass(object)? else {
        return Ok(None);
    };
    let is_unusual =
        tensor.memory.place == Place::Elsewhere || tensor.is_neg()? || tensor.lacks_memory()?;
    Ok((!is_unusual).then_some(tensor))
}

fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::Bf16)
}

/// Whether the kernels take a weight, bias or residual as it is, and it has the sizes of `shape`.
fn goes_with(companion: &Memory, input: &Memory, shape: &[Dimension]) -> bool {
    let size = |&(size, _): &Dimension| size;
    companion.place == input.place
        && (companion.dtype == input.dtype || companion.dtype == Some(DType::F32))
        && companion
            .dimensions
            .iter()
            .map(size)
            .eq(shape.iter().map(size))
}

fn needs_gradient(x: &Tensor, companions: &[Option<Tensor>]) -> PyResult<bool> {
    if torch::is_grad_enabled(x.py())? {
        for tensor in [x].into_iter().chain(companions.iter().flatten()) {
            if tensor.requires_grad()? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
