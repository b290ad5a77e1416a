//! Whether a call can go straight to the kernels. Python would take several times as long to tell.

use crate::{
    dlpack::{Memory, Place},
    torch,
};
use pyo3::{intern, prelude::*, types::PyTuple};
use rowfuse::DType;

/// 0 unless nothing watches, all are `None` or plain tensors, and the kernels take the first's
/// device and type. Otherwise 2 if autograd must record the call, and else 1.
#[pyfunction]
pub fn directness(tensors: &Bound<PyTuple>, simulates: bool) -> PyResult<u8> {
    let py = tensors.py();
    let first = tensors.get_borrowed_item(0)?;
    if !torch::is_of_no_subclass(&first)? || torch::is_watched(py)? {
        return Ok(0);
    }
    let Memory { place, dtype, .. } = Memory::of(&first)?;
    if !(matches!(place, Place::Cuda(_)) || (simulates && place == Place::Cpu))
        || !matches!(dtype, Some(DType::F32 | DType::F16 | DType::Bf16))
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
