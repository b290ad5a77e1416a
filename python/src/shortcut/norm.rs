//! The shortcuts of the norms.

use super::{goes_with, is_float, needs_gradient, plain};
use crate::{
    dlpack::Memory,
    layout::Dimension,
    norm::{self, Operands, Settings},
    torch::{self, Allocator, Tensor},
};
use pyo3::{
    intern,
    prelude::*,
    types::{PyList, PyTuple},
};
use rowfuse::DType;

/// `y`, the sum, and if autograd needs them, the mean and rstd.
type Outputs<'py> = (
    Tensor<'py>,
    Option<Tensor<'py>>,
    Option<Tensor<'py>>,
    Option<Tensor<'py>>,
);

/// Normalises the last dimension.
#[pyfunction]
pub fn norm_shortcut<'py>(
    settings: Settings,
    x: &Bound<'py, PyAny>,
    normalized_shape: &Bound<'py, PyAny>,
    weight: &Bound<'py, PyAny>,
    bias: &Bound<'py, PyAny>,
    residual: &Bound<'py, PyAny>,
) -> PyResult<Option<Outputs<'py>>> {
    if !settings.has_usual_eps() || torch::is_watched(x.py())? {
        return Ok(None);
    }
    let Some(x) = plain(x)? else {
        return Ok(None);
    };
    let Some((outer, row)) = split_row(&x.memory, normalized_shape) else {
        return Ok(None);
    };
    let mut companions = [None, None, None];
    let expected = [(weight, row), (bias, row), (residual, &x.memory.dimensions)];
    for (companion, (object, shape)) in companions.iter_mut().zip(expected) {
        if !object.is_none() {
            let fits = |each: &Tensor| goes_with(&each.memory, &x.memory, shape);
            *companion = plain(object)?.filter(fits);
            if companion.is_none() {
                return Ok(None);
            }
        }
    }
    let training = needs_gradient(&x, &companions)?;
    let [weight, bias, residual] = companions;

    let allocator = Allocator::beside(&x)?;
    let per_row = |needed: bool| {
        needed
            .then(|| allocator.empty(outer, DType::F32))
            .transpose()
    };
    let y = allocator.like("input", &x)?;
    let sum = residual
        .as_ref()
        .map(|each| allocator.like("residual", each))
        .transpose()?;
    let (mean, rstd) = (per_row(training && settings.centred)?, per_row(training)?);

    let operands = Operands(x, weight, bias, residual, y, sum);
    norm::launch_forward(&settings, &operands, &mean, &rstd)?;
    let Operands(.., y, sum) = operands;
    Ok(Some((y, sum, mean, rstd)))
}

/// What `RowfuseNorm.backward` would return, or `None` if the call is not plain. It decides before
/// it unpacks the saved tensors, since checkpointing allows that only once.
#[pyfunction]
pub fn norm_backward_shortcut<'py>(
    ctx: &Bound<'py, PyAny>,
    dy: &Bound<'py, PyAny>,
    dsum: Option<&Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, PyTuple>>> {
    let py = ctx.py();
    if torch::is_grad_enabled(py)? || torch::is_watched(py)? {
        return Ok(None);
    }
    let (dy, dsum) = match (plain(dy)?, dsum.map(plain).transpose()?) {
        (None, _) | (_, Some(None)) => return Ok(None),
        (Some(dy), dsum) => (dy, dsum.flatten()),
    };
    let settings = ctx.getattr(intern!(py, "settings"))?.extract()?;
    let saved = ctx.getattr(intern!(py, "saved_tensors"))?.extract()?;
    let needed = ctx.getattr(intern!(py, "needs_input_grad"))?;
    let (x, weight, bias, sum, _, _): (_, _, _, _, bool, bool) = needed.extract()?;
    let needed = norm::Needed {
        x,
        sum,
        weight,
        bias,
    };
    let found = norm::gradients(settings, saved, dy, dsum, needed)?;
    let dsum = found.dx.into_pyobject(py)?;
    let dx = found
        .rounded_dx
        .map_or(Ok(dsum.clone()), |it| it.into_pyobject(py))?;
    let gradients = (
        dx,
        found.dweight,
        found.dbias,
        sum.then_some(dsum),
        py.None(),
        py.None(),
    );
    gradients.into_pyobject(py).map(Some)
}

/// The dimensions that count rows and the one that makes a row, if the kernels take this input.
fn split_row<'a>(
    input: &'a Memory,
    normalized_shape: &Bound<PyAny>,
) -> Option<(&'a [Dimension], &'a [Dimension])> {
    let (&(columns, _), outer) = input.dimensions.split_last()?;
    let is_taken = is_float(input.dtype?) && columns > 0 && only_size(normalized_shape)? == columns;
    is_taken.then(|| input.dimensions.split_at(outer.len()))
}

fn only_size(shape: &Bound<PyAny>) -> Option<usize> {
    let (size,) = match shape.cast::<PyTuple>() {
        Ok(tuple) => tuple.extract(),
        Err(_) => shape.cast::<PyList>().ok()?.to_tuple().extract(),
    }
    .ok()?;
    Some(size)
}
