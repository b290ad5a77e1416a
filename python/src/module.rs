//! What `patch` asks of a module at each call. Where the answer is no, Python finds the reason.

use crate::{
    dlpack::Memory,
    lookup::{Object, attribute, hasattr, imported, item, unless_none, vars},
    route, torch,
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

/// A swapped norm that has a weight, no bias and no conditions, and is one call of the kernel.
pub struct Norm<'py> {
    pub weight: Object<'py>,
    pub centred: bool,
    /// `eps`, `weight_offset` and `llama_rounding`.
    pub numbers: (f64, f64, bool),
    plan: Object<'py>,
    site: Object<'py>,
}

impl<'py> Norm<'py> {
    /// For rows of that size and dtype. Whatever can change after the patch is read at each call.
    pub fn of(norm: &Object<'py>, size: usize, dtype: &Object<'py>) -> PyResult<Option<Self>> {
        let (py, own) = (norm.py(), vars(norm)?);
        let (Some((site, formula)), Some(held)) = (formula(&own)?, parameters(&own)?) else {
            return Ok(None);
        };
        let Some(weight) = held.get_item(attribute!(formula, "weight"))? else {
            return Ok(None);
        };
        let row = attribute!(formula, "shape");
        if !attribute!(formula, "bias").is_none()
            || attribute!(formula, "conditions").is_truthy()?
            || !torch::is_of_no_subclass(&weight)?
            || route::shape(&Memory::of(&weight)?) != Some([size])
            || !(row.is_none() || row.eq((size,))?)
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
        let offset = attribute!(formula, "weight_offset").extract()?;
        Ok(Some(Self {
            weight,
            centred: attribute!(formula, "centred").is_truthy()?,
            numbers: (eps.extract()?, offset, is_llama),
            plan,
            site,
        }))
    }
}

/// `operands` of `_patch/norms/forward.py`, for a [`Norm`] of a plain input.
#[pyfunction]
pub fn usual_operands<'py>(
    norm: &Object<'py>,
    x: &Object<'py>,
    dtype: &Object<'py>,
) -> PyResult<Option<Object<'py>>> {
    let py = norm.py();
    if torch::is_of_no_subclass(x)?
        && let Some(&(size, _)) = Memory::of(x)?.dimensions.last()
        && let Some(norm) = Norm::of(norm, size, dtype)?
    {
        let (eps, offset, is_llama) = norm.numbers;
        let invariant = attribute!(norm.site, "batch_invariant");
        let margin = attribute!(norm.site, "sm_margin");
        // This is twice as quick as a named tuple's constructor.
        let new = attribute!(PyTuple::type_object(py), "__new__");
        let kind = imported!(py, "rowfuse._ops.norm", "NormSettings");
        let settings = new.call1((
            kind,
            (norm.centred, 1, eps, offset, is_llama, invariant, margin),
        ))?;
        let kind = imported!(py, "rowfuse._patch.norms.forward", "Operands");
        let fields = (norm.weight, py.None(), settings, norm.plan, true);
        return new.call1((kind, fields)).map(Some);
    }
    Ok(None)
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
