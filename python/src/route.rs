//! Whether a call can go straight to the kernels. Python would take several times as long to tell.

use crate::{
    dlpack::{Memory, Place},
    layout::{self, Dimension},
    torch,
};
use pyo3::{
    intern,
    prelude::*,
    types::{PyList, PyTuple},
};
use rowfuse::DType;

/// 0 unless nothing watches, all are `None` or plain tensors, and the first has elements of a
/// device and type that the kernels take. Otherwise 2 if autograd must record the call, and else 1.
#[pyfunction]
pub fn directness(tensors: &Bound<PyTuple>, simulates: bool) -> PyResult<u8> {
    let py = tensors.py();
    let first = tensors.get_borrowed_item(0)?;
    if !torch::is_of_no_subclass(&first)? || torch::is_watched(py)? {
        return Ok(0);
    }
    let Memory {
        place,
        dtype,
        dimensions,
        ..
    } = Memory::of(&first)?;
    if !(matches!(place, Place::Cuda(_)) || (simulates && place == Place::Cpu))
        || !matches!(dtype, Some(DType::F32 | DType::F16 | DType::Bf16))
        || layout::len(&dimensions) == 0
    {
        return Ok(0);
    }
    let (may_record, mut records) = (torch::is_grad_enabled(py)?, false);
    for tensor in tensors.iter_borrowed().filter(|it| !it.is_none()) {
        let says = |method| tensor.call_method0(method)?.is_truthy();
        if !torch::is_of_no_subclass(&tensor)?
            || says(intern!(py, "is_neg"))?
            || says(intern!(py, "_is_zerotensor"))?
        {
            return Ok(0);
        }
        if may_record && !records {
            records = tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        }
    }
    Ok(1 + u8::from(records))
}

/// Of plain tensors: whether `row` has the sizes at the end of `input`,
/// and the others are `None` or have its dtype or f32, and the sizes of a row or of all of it.
#[pyfunction]
pub fn are_companions(
    input: &Bound<PyAny>,
    row: &Bound<PyAny>,
    of_a_row: &Bound<PyTuple>,
    of_all: &Bound<PyTuple>,
) -> PyResult<bool> {
    let row = match (row.cast::<PyTuple>(), row.cast::<PyList>()) {
        (Ok(tuple), _) => tuple.clone(),
        (_, Ok(list)) => list.to_tuple(),
        _ => return Ok(false),
    };
    let input = Memory::of(input)?;
    let (_, columns) = layout::split(&input.dimensions, row.len());
    let given = row.iter_borrowed().map(|it| it.extract().ok());
    if row.is_empty() || !given.eq(sizes(columns).map(Some)) {
        return Ok(false);
    }
    for (tensors, shape) in [(of_a_row, columns), (of_all, &input.dimensions)] {
        for tensor in tensors.iter_borrowed().filter(|it| !it.is_none()) {
            let Memory {
                dtype, dimensions, ..
            } = Memory::of(&tensor)?;
            let is_taken = dtype == input.dtype || dtype == Some(DType::F32);
            if !is_taken || !sizes(&dimensions).eq(sizes(shape)) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

fn sizes(dimensions: &[Dimension]) -> impl Iterator<Item = usize> {
    dimensions.iter().map(|(size, _)| *size)
}
