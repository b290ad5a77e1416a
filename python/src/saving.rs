//! What a node saves. Under hooks autograd checks no versions, so these do.

use crate::{
    bundle::Bundle,
    lookup::{Object, attribute, imported, unless_none},
};
use pyo3::{
    intern,
    prelude::*,
    types::{PyList, PyTuple},
};

/// The pair that is active, as under checkpointing or offloading.
#[pyfunction]
pub fn saved_tensor_hooks(py: Python<'_>) -> PyResult<Option<Object<'_>>> {
    let top = imported!(py, "torch._C._autograd", "_top_saved_tensors_default_hooks");
    Ok(unless_none(top.call1((true,))?))
}

/// The hook by which non-reentrant checkpointing takes what is saved here.
#[pyfunction]
pub fn checkpoints_pack(py: Python<'_>) -> PyResult<Option<Object<'_>>> {
    let Some(hooks) = saved_tensor_hooks(py)? else {
        return Ok(None);
    };
    let pack = hooks.get_item(0)?;
    if let Ok(bundle) = pack.cast::<Bundle>() {
        return Ok(Some(bundle.get().checkpoints_pack.bind(py).clone()));
    }
    let getattr = imported!(py, "builtins", "getattr");
    let pack = getattr.call1((&pack, intern!(py, "__wrapped__"), &pack))?;
    let home = getattr.call1((&pack, intern!(py, "__module__"), py.None()))?;
    let is_checkpoints = home.eq(intern!(py, "torch.utils.checkpoint"))?;
    Ok(is_checkpoints.then_some(pack))
}

/// `save_for_backward`, for `saved` in `_core/autograd.py`.
#[pyfunction]
#[pyo3(signature = (ctx, *tensors))]
pub fn save(ctx: &Object, tensors: &Bound<PyTuple>) -> PyResult<()> {
    let py = ctx.py();
    let is_compiling = imported!(py, "torch.compiler", "is_compiling");
    let hooks = match saved_tensor_hooks(py)? {
        Some(hooks) if !is_compiling.call0()?.is_truthy()? => hooks,
        _ => return ctx.setattr(intern!(py, "to_save"), tensors),
    };
    let is_checkpointed = checkpoints_pack(py)?.is_some();
    // A bundle knows by itself which of its tensors nobody has written to.
    let is_bundled = hooks.get_item(0)?.is_instance_of::<Bundle>();
    let (watched, parameters) = (PyList::empty(py), PyList::empty(py));
    let mut to_save: Vec<_> = tensors.iter().map(unless_none).collect();
    for (place, each) in tensors.iter().enumerate().filter(|(_, it)| !it.is_none()) {
        if is_checkpointed && each.is_exact_instance(imported!(py, "torch.nn", "Parameter")) {
            // A checkpoint would give the same one back.
            parameters.append((place, to_save[place].take()))?;
        } else if is_activation(&each)? {
            let is_plain = each.is_exact_instance(imported!(py, "torch", "Tensor"));
            let counter = (is_plain && !is_bundled).then(|| version_counter(&each));
            watched.append((place, attribute!(each, "_version"), counter.transpose()?))?;
        }
    }
    ctx.setattr(intern!(py, "watched"), watched)?;
    ctx.setattr(intern!(py, "parameters_saved"), parameters)?;
    ctx.setattr(intern!(py, "to_save"), PyTuple::new(py, to_save)?)
}

/// Under hooks PyTorch lets an optimiser write to a parameter, so that is not watched.
fn is_activation(tensor: &Object) -> PyResult<bool> {
    let py = tensor.py();
    let plain = imported!(py, "torch", "Tensor");
    let parameter = imported!(py, "torch.nn", "Parameter");
    if !tensor.is_exact_instance(plain) {
        return Ok(tensor.get_type().name()? == "DTensor" && !tensor.is_instance(parameter)?);
    }
    let base = attribute!(tensor, "_base");
    if !base.is_none() && !base.is_exact_instance(plain) && base.is_instance(parameter)? {
        return Ok(false);
    }
    let is_inference = tensor.call_method0(intern!(py, "is_inference"))?;
    Ok(!is_inference.is_truthy()?)
}

/// A tensor that shares it, and keeps no memory alive.
fn version_counter<'py>(tensor: &Object<'py>) -> PyResult<Object<'py>> {
    let py = tensor.py();
    let alias = tensor.call_method0(intern!(py, "detach"))?;
    let no_memory = imported!(py, "rowfuse._core.autograd", "NO_MEMORY");
    alias.setattr(intern!(py, "data"), no_memory)?;
    Ok(alias)
}

/// Of the tensors that the hooks gave back, one that has changed since `save`.
#[pyfunction]
pub fn first_modified<'py>(
    watched: &Bound<'py, PyList>,
    tensors: &Object<'py>,
) -> PyResult<Option<Object<'py>>> {
    let version_of = |tensor: &Object| attribute!(tensor, "_version").extract::<u64>();
    for each in watched {
        let (place, version, counter): (usize, u64, Object) = each.extract()?;
        let tensor = tensors.get_item(place)?;
        let is_written = counter.is_none() || version_of(&counter)? != version;
        // A hook's own copy is new, and a recomputation may stop before it comes to the write.
        if is_written && ![0, version].contains(&version_of(&tensor)?) {
            return Ok(Some(tensor));
        }
    }
    Ok(None)
}
