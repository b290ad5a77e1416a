//! The commonest call of a norm, from its checks to its launch with no Python in between.
//!
//! A small norm takes less time on the GPU than the general path takes on the host.

use crate::{
    call::Call,
    norm::Settings,
    torch::{self, Place, Tensor},
};
use pyo3::{prelude::*, types::PyTuple};
use rowfuse::{
    DType,
    raw::{Array, Matrix},
};

/// `y`, and if autograd needs them, the mean and rstd.
type Outputs<'py> = (Tensor<'py>, Option<Tensor<'py>>, Option<Tensor<'py>>);

/// Normalises the last dimension of plain, contiguous tensors that the kernels take as they are.
/// Any other call, right or wrong, gets `None` and is left to the general path.
#[pyfunction]
pub fn norm_shortcut<'py>(
    settings: Settings,
    x: Tensor<'py>,
    normalized_shape: &Bound<'py, PyAny>,
    weight: Option<Tensor<'py>>,
    bias: Option<Tensor<'py>>,
) -> PyResult<Option<Outputs<'py>>> {
    let Some(input) = Plain::of(&x)? else {
        return Ok(None);
    };
    let columns = input.columns;
    if only_size(normalized_shape) != Some(columns) {
        return Ok(None);
    }
    let mut parameters = [None; 2];
    let mut requires_grad = input.requires_grad;
    for (array, tensor) in parameters.iter_mut().zip([&weight, &bias]) {
        let Some(tensor) = tensor else { continue };
        let Some(parameter) = Plain::of(tensor)?.filter(|each| each.goes_with(&input)) else {
            return Ok(None);
        };
        *array = Some(Array::new(parameter.address, parameter.dtype, columns));
        requires_grad |= parameter.requires_grad;
    }

    let training = requires_grad && torch::is_grad_enabled(x.py())?;
    let per_row = |needed: bool| needed.then(|| x.new_empty(input.rows, DType::F32));
    let y = x.empty_like()?;
    let mean = per_row(training && settings.centred).transpose()?;
    let rstd = per_row(training).transpose()?;

    let matrix = |address| Matrix::new(address, input.dtype, input.rows, columns);
    let statistic = |tensor: &Tensor| {
        let address = tensor.address();
        address.map(|address| Array::new(address, DType::F32, input.rows))
    };
    let mut operation = settings.forward(matrix(input.address), matrix(y.address()?));
    [operation.weight, operation.bias] = parameters;
    operation.mean = mean.as_ref().map(statistic).transpose()?;
    operation.rstd = rstd.as_ref().map(statistic).transpose()?;
    // SAFETY: the operands describe the arguments and the outputs, which are all in this place.
    unsafe { Call::at(input.place, &x, 1)?.launch(&operation) }?;
    Ok(Some((y, mean, rstd)))
}

/// A contiguous floating-point tensor of no subclass, with rows that are not empty.
struct Plain {
    place: Place,
    address: u64,
    dtype: DType,
    is_vector: bool,
    rows: usize,
    columns: usize,
    requires_grad: bool,
}

impl Plain {
    fn of(tensor: &Tensor) -> PyResult<Option<Self>> {
        if !tensor.is_plain()? || !tensor.is_contiguous()? {
            return Ok(None);
        }
        let Some(dtype @ (DType::F32 | DType::F16 | DType::Bf16)) = tensor.known_dtype()? else {
            return Ok(None);
        };
        let (place, shape) = (tensor.place()?, tensor.shape()?);
        let (rows, columns) = shape.rows_and_columns(1)?;
        if place == Place::Elsewhere || shape.dims() == 0 || columns == 0 {
            return Ok(None);
        }
        Ok(Some(Self {
            place,
            address: tensor.address()?,
            dtype,
            is_vector: shape.dims() == 1,
            rows,
            columns,
            requires_grad: tensor.requires_grad()?,
        }))
    }

    /// Whether this can be the weight or bias of `input`.
    fn goes_with(&self, input: &Self) -> bool {
        let dtype_fits = self.dtype == input.dtype || self.dtype == DType::F32;
        dtype_fits && self.is_vector && self.columns == input.columns && self.place == input.place
    }
}

fn only_size(shape: &Bound<PyAny>) -> Option<usize> {
    let (size,) = shape.cast::<PyTuple>().ok()?.extract().ok()?;
    Some(size)
}
