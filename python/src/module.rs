//! What `patch` asks of a module at each call. Where the answer is no, Python finds the reason.

use crate::{
    dlpack::Memory,
    lookup::{Object, attribute, hasattr, imported, item, unless_none, vars},
    torch,
};
use pyo3::{
    PyTypeInfo, intern,
    prelude::*,
    types::{PyDict, PyFloat, PyList, PyTuple},
};

/// Whether there is no hook at all, so that calling it would only run its class's forward.
#[pyfunction]
pub fn has_no_obstacle(module: &Object) -> PyResult<bool> {
    let (py, own) = (module.py(), vars(module)?);
    let global = imported!(py, "rowfuse._core.interception", "GLOBAL_HOOKS");
    let hooks = [
        item!(own, "_forward_pre_hooks"),
        item!(own, "_forward_hooks"),
        item!(own, "_backward_pre_hooks"),
        item!(own, "_backward_hooks"),
    ];
    for each in hooks.into_iter().flatten().chain(global.cast::<PyList>()?) {
        if each.is_truthy()? {
            return Ok(false);
        }
    }
    let call = imported!(py, "rowfuse._core.interception", "CALL");
    Ok(item!(own, "forward").is_none()
        && attribute!(module.get_type(), "__call__").is(call)
        && attribute!(module, "_compiled_call_impl").is_none())
}

/// Those in a module's attributes, unless a library has put a mapping of its own in their place.
pub fn parameters<'py>(own: &Bound<'py, PyDict>) -> PyResult<Option<Bound<'py, PyDict>>> {
    Ok(item!(own, "_parameters").and_then(|it| it.cast_into_exact().ok()))
}

/// The site and the formula of a swapped norm.
fn formula<'py>(own: &Bound<'py, PyDict>) -> PyResult<Option<(Object<'py>, Object<'py>)>> {
    let Some(site) = item!(own, "_rowfuse") else {
        return Ok(None);
    };
    Ok(unless_none(attribute!(site, "formula")).map(|formula| (site, formula)))
}

/// Whether it is a norm of one tensor, whose work a block may do.
#[pyfunction]
pub fn is_our_norm(module: &Object) -> PyResult<bool> {
    let (py, forward) = (module.py(), attribute!(module.get_type(), "forward"));
    match formula(&vars(module)?)? {
        Some((_, formula)) => Ok(attribute!(formula, "gate").is_none()
            && hasattr(&forward, intern!(py, "_rowfuse_proof"))?),
        None => imported!(py, "rowfuse._patch.norms.forward", "OUR_FORWARDS").contains(forward),
    }
}

/// `operands` of `_patch/norms/forward.py`, for a swapped norm that has a weight, no bias and no
/// conditions, and whose weight the kernels take as it is.
#[pyfunction]
pub fn usual_operands<'py>(
    norm: &Object<'py>,
    x: &Object<'py>,
    dtype: &Object<'py>,
) -> PyResult<Option<Object<'py>>> {
    let (py, own) = (norm.py(), vars(norm)?);
    let (Some((site, formula)), Some(held)) = (formula(&own)?, parameters(&own)?) else {
        return Ok(None);
    };
    let Some(weight) = held.get_item(attribute!(formula, "weight"))? else {
        return Ok(None);
    };
    if !attribute!(formula, "bias").is_none()
        || attribute!(formula, "conditions").is_truthy()?
        || !is_a_row_of(&weight, x, &attribute!(formula, "shape"))?
        || !is_as_proven(&attribute!(norm, "_rowfuse_proof"))?
    {
        return Ok(None);
    }
    let eps = attribute!(formula, "eps");
    let eps = eps.cast().map_or(Ok(eps.clone()), |it| norm.getattr(it))?;
    let weight_dtype = attribute!(weight, "dtype");
    let case = (dtype, &weight_dtype, py.None(), torch::is_autocast(py)?);
    let plans = attribute!(formula, "plans").cast_into::<PyDict>()?;
    let Some(plan) = plans.get_item(case)? else {
        return Ok(None);
    };
    let is_llama = plan.eq(intern!(py, "llama"))?;
    if !eps.is_exact_instance_of::<PyFloat>()
        || !(weight_dtype.is(dtype) || weight_dtype.is(imported!(py, "torch", "float32")))
        || !(is_llama || plan.eq(intern!(py, "single"))?)
    {
        return Ok(None);
    }
    let settings = (
        attribute!(formula, "centred"),
        1,
        eps,
        attribute!(formula, "weight_offset"),
        is_llama,
        attribute!(site, "batch_invariant"),
        attribute!(site, "sm_margin"),
    );
    // This is twice as quick as a named tuple's constructor.
    let new = attribute!(PyTuple::type_object(py), "__new__");
    let settings = new.call1((imported!(py, "rowfuse._ops.norm", "NormSettings"), settings))?;
    let kind = imported!(py, "rowfuse._patch.norms.forward", "Operands");
    let operands = new.call1((kind, (weight, py.None(), settings, plan, true)))?;
    Ok(Some(operands))
}

/// Whether a plain weight has the size of a plain input's last dimension, as `shape` has if given.
fn is_a_row_of(weight: &Object, x: &Object, shape: &Object) -> PyResult<bool> {
    if !torch::is_of_no_subclass(weight)? || !torch::is_of_no_subclass(x)? {
        return Ok(false);
    }
    let (weight, x) = (Memory::of(weight)?, Memory::of(x)?);
    Ok(match (&weight.dimensions[..], x.dimensions.last()) {
        ([(size, _)], Some((last, _))) => size == last && (shape.is_none() || shape.eq((size,))?),
        _ => false,
    })
}

/// Whether the class still has the forward that was probed, and that still has its globals.
fn is_as_proven(proof: &Object) -> PyResult<bool> {
    let (original, proven, read): (Object, Object, Bound<PyList>) = proof.extract()?;
    for each in read {
        let each = each.cast_into::<PyTuple>()?;
        let (globals, name, value): (Bound<PyDict>, Object, Object) = each.extract()?;
        if !globals.get_item(name)?.is_some_and(|now| now.is(&value)) {
            return Ok(false);
        }
    }
    Ok(attribute!(original, "forward").is(proven))
}
