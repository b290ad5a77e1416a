//! RMSNorm and LayerNorm.

use crate::{
    call::{
        Access::{Read, Write},
        Call,
    },
    layout,
    options::launch_options,
    torch::{Allocator, Tensor},
};
use pyo3::{exceptions::PyTypeError, prelude::*, types::PyTuple};
use rowfuse::{
    LaunchOptions, Norm, Rounding,
    raw::{Matrix, NormBackward, NormForward},
};

/// The fields of `NormSettings` in `_settings.py`, from any tuple that has them in order.
pub struct Settings {
    pub centred: bool,
    row_dims: usize,
    eps: f32,
    weight_offset: f32,
    llama_rounding: bool,
    options: LaunchOptions,
}

impl<'py> FromPyObject<'_, 'py> for Settings {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let fields = object.cast::<PyTuple>()?;
        let field = |index| fields.get_borrowed_item(index);
        let number = |index, name| {
            let error = |_| PyTypeError::new_err(format!("`{name}` must be a number"));
            field(index)?.extract().map_err(error)
        };
        Ok(Self {
            centred: field(0)?.extract()?,
            row_dims: field(1)?.extract()?,
            eps: number(2, "eps")?,
            weight_offset: number(3, "weight_offset")?,
            llama_rounding: field(4)?.extract()?,
            options: launch_options(&*field(5)?, &*field(6)?)?,
        })
    }
}

impl Settings {
    /// PyTorch takes any `eps`, and the kernels only these.
    pub fn has_usual_eps(&self) -> bool {
        (0.0..=f32::MAX).contains(&self.eps)
    }

    fn norm(&self) -> Norm {
        if self.centred { Norm::Layer } else { Norm::Rms }
    }

    fn rounding(&self) -> Rounding {
        if self.llama_rounding {
            Rounding::Llama
        } else {
            Rounding::Single
        }
    }
}

/// The operands that every forward has: `x`, `weight`, `bias`, `residual`, `y` and `sum`.
#[derive(FromPyObject)]
pub struct Operands<'py>(
    pub Tensor<'py>,
    pub Option<Tensor<'py>>,
    pub Option<Tensor<'py>>,
    pub Option<Tensor<'py>>,
    pub Tensor<'py>,
    pub Option<Tensor<'py>>,
);

fn forward<'a, 'py>(
    settings: &Settings,
    Operands(x, weight, bias, residual, y, sum): &'a Operands<'py>,
) -> PyResult<(Call<'a, 'py>, NormForward)> {
    let mut call = Call::new(x, settings.row_dims)?;
    let x = call.matrix("input", x, Read)?;
    let y = call.matrix("y", y, Write)?;
    let mut operation = NormForward::new(settings.norm(), x, y, settings.eps);
    operation.weight_offset = settings.weight_offset;
    operation.rounding = settings.rounding();
    operation.options = settings.options;
    operation.weight = call.optional_array("weight", weight, Read)?;
    operation.bias = call.optional_array("bias", bias, Read)?;
    operation.residual = call.optional_matrix("residual", residual, Read)?;
    operation.sum = call.optional_matrix("sum", sum, Write)?;
    Ok((call, operation))
}

pub fn launch_forward<'py>(
    settings: &Settings,
    operands: &Operands<'py>,
    mean: &Option<Tensor<'py>>,
    rstd: &Option<Tensor<'py>>,
) -> PyResult<()> {
    let (mut call, mut operation) = forward(settings, operands)?;
    operation.mean = call.optional_array("mean", mean, Write)?;
    operation.rstd = call.optional_array("rstd", rstd, Write)?;
    call.tune(&mut operation)?;
    // SAFETY: the operands describe this function's arguments.
    unsafe { call.launch(&operation) }
}

#[pyfunction]
pub fn norm_forward<'py>(
    settings: Settings,
    operands: Operands<'py>,
    mean: Option<Tensor<'py>>,
    rstd: Option<Tensor<'py>>,
) -> PyResult<()> {
    launch_forward(&settings, &operands, &mean, &rstd)
}

/// With no `scale`, each row gets its own, and `scale_inv` has one value for each.
#[pyfunction]
pub fn norm_forward_fp8<'py>(
    settings: Settings,
    operands: Operands<'py>,
    scale: Option<Tensor<'py>>,
    scale_inv: Tensor<'py>,
    amax: Option<Tensor<'py>>,
    transposed: Option<Tensor<'py>>,
) -> PyResult<()> {
    let (mut call, mut operation) = forward(&settings, &operands)?;
    let scale_inv = Some(call.array("scale_inv", &scale_inv, Write)?);
    operation.scale = call.optional_array("scale", &scale, Read)?;
    match scale {
        Some(_) => operation.scale_inv = scale_inv,
        None => operation.row_scale_inv = scale_inv,
    }
    operation.amax = call.optional_array("amax", &amax, Write)?;
    if let Some(tensor) = &transposed {
        let bytes = call.array("transposed", tensor, Write)?;
        let (rows, columns) = layout::rows_and_columns(&tensor.memory.dimensions, 1);
        operation.transposed = Some(Matrix::new(bytes.address, bytes.dtype, rows, columns));
    }
    call.tune(&mut operation)?;
    // SAFETY: the operands describe this function's arguments.
    unsafe { call.launch(&operation) }
}

/// What a forward keeps for its backward: `x` or the sum, `weight`, `bias`, `mean` and `rstd`.
#[derive(FromPyObject)]
pub struct Saved<'py>(
    Tensor<'py>,
    Option<Tensor<'py>>,
    Option<Tensor<'py>>,
    Option<Tensor<'py>>,
    Tensor<'py>,
);

/// Returns `dx`, and `dweight` and `dbias` if they are needed.
#[pyfunction]
pub fn norm_backward<'py>(
    settings: Settings,
    saved: Saved<'py>,
    dy: Tensor<'py>,
    dsum: Option<Tensor<'py>>,
    weight_needed: bool,
    bias_needed: bool,
) -> PyResult<(Tensor<'py>, Option<Tensor<'py>>, Option<Tensor<'py>>)> {
    let needed = Needed {
        x: false,
        sum: true,
        weight: weight_needed,
        bias: bias_needed,
    };
    let Gradients {
        dx, dweight, dbias, ..
    } = gradients(settings, saved, dy, dsum, needed)?;
    Ok((dx, dweight, dbias))
}

/// With an f32 residual under narrower x, their gradients are the same values in two types.
pub struct Needed {
    pub x: bool,
    pub sum: bool,
    pub weight: bool,
    pub bias: bool,
}

pub struct Gradients<'py> {
    /// In the sum's type if that is needed, else in x's.
    pub dx: Tensor<'py>,
    /// In x's type, if that is needed too and is another.
    pub rounded_dx: Option<Tensor<'py>>,
    pub dweight: Option<Tensor<'py>>,
    pub dbias: Option<Tensor<'py>>,
}

pub fn gradients<'py>(
    settings: Settings,
    saved: Saved<'py>,
    dy: Tensor<'py>,
    dsum: Option<Tensor<'py>>,
    needed: Needed,
) -> PyResult<Gradients<'py>> {
    let Saved(x, weight, bias, mean, rstd) = saved;
    // The forward's operator saves its arguments as they came, and a hook may return any view.
    let resolve = |tensor: Option<Tensor<'py>>| tensor.map(Tensor::resolve_neg).transpose();
    let (x, rstd) = (x.resolve_neg()?, rstd.resolve_neg()?);
    let (weight, mean) = (resolve(weight)?, resolve(mean)?);
    let mut call = Call::new(&x, settings.row_dims)?;
    let allocator = Allocator::beside(&x)?;
    let gradient = |name, parameter: &Option<Tensor<'py>>, needed| {
        let parameter = parameter.as_ref().filter(|_| needed);
        parameter.map(|each| allocator.like(name, each)).transpose()
    };
    let narrow = dy.dtype("dy")?;
    let has_two_types = needed.x && x.memory.dtype != Some(narrow);
    let rounded_dx = has_two_types.then(|| allocator.empty(&x.memory.dimensions, narrow));
    let (dx, rounded_dx) = match rounded_dx.transpose()? {
        Some(rounded) if !needed.sum => (rounded, None),
        rounded => (allocator.like("input", &x)?, rounded),
    };
    let dweight = gradient("weight", &weight, needed.weight)?;
    let dbias = gradient("bias", &bias, needed.bias)?;

    let mut operation = NormBackward::new(
        settings.norm(),
        call.matrix("input", &x, Read)?,
        call.matrix("dy", &dy, Read)?,
        call.array("rstd", &rstd, Read)?,
        call.matrix("dx", &dx, Write)?,
    );
    operation.weight_offset = settings.weight_offset;
    operation.rounding = settings.rounding();
    operation.options = settings.options;
    operation.weight = call.optional_array("weight", &weight, Read)?;
    operation.mean = call.optional_array("mean", &mean, Read)?;
    operation.dsum = call.optional_matrix("dsum", &dsum, Read)?;
    operation.dweight = call.optional_array("dweight", &dweight, Write)?;
    operation.dbias = call.optional_array("dbias", &dbias, Write)?;
    operation.rounded_dx = call.optional_matrix("dx", &rounded_dx, Write)?;
    call.tune(&mut operation)?;
    operation.workspace = call.workspace(&operation, &allocator)?;
    // SAFETY: the operands describe this function's arguments.
    unsafe { call.launch(&operation) }?;
    Ok(Gradients {
        dx,
        rounded_dx,
        dweight,
        dbias,
    })
}
