//! RMSNorm and LayerNorm.

use crate::{
    call::{
        Access::{Read, Write},
        Call,
    },
    torch::Tensor,
};
use pyo3::prelude::*;
use rowfuse::{
    Norm, Rounding,
    raw::{Matrix, NormBackward, NormForward},
};

/// The fields of `NormSettings` in `_settings.py`.
#[derive(FromPyObject)]
pub struct Settings {
    pub centred: bool,
    row_dims: usize,
    eps: f32,
    weight_offset: f32,
    llama_rounding: bool,
}

impl Settings {
    pub fn forward(&self, x: Matrix, y: Matrix) -> NormForward {
        let mut operation = NormForward::new(self.norm(), x, y, self.eps);
        operation.weight_offset = self.weight_offset;
        operation.rounding = self.rounding();
        operation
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
    Tensor<'py>,
    Option<Tensor<'py>>,
    Option<Tensor<'py>>,
    Option<Tensor<'py>>,
    Tensor<'py>,
    Option<Tensor<'py>>,
);

fn forward<'py>(
    settings: &Settings,
    Operands(x, weight, bias, residual, y, sum): &Operands<'py>,
) -> PyResult<(Call<'py>, NormForward)> {
    let mut call = Call::new(x, settings.row_dims)?;
    let x = call.matrix("input", x, Read)?;
    let y = call.matrix("y", y, Write)?;
    let mut operation = settings.forward(x, y);
    operation.weight = call.optional_array("weight", weight, Read)?;
    operation.bias = call.optional_array("bias", bias, Read)?;
    operation.residual = call.optional_matrix("residual", residual, Read)?;
    operation.sum = call.optional_matrix("sum", sum, Write)?;
    Ok((call, operation))
}

#[pyfunction]
pub fn norm_forward<'py>(
    settings: Settings,
    operands: Operands<'py>,
    mean: Option<Tensor<'py>>,
    rstd: Option<Tensor<'py>>,
) -> PyResult<()> {
    let (mut call, mut operation) = forward(&settings, &operands)?;
    operation.mean = call.optional_array("mean", &mean, Write)?;
    operation.rstd = call.optional_array("rstd", &rstd, Write)?;
    // SAFETY: the operands describe this function's arguments.
    unsafe { call.launch(&operation) }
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
        let (rows, columns) = tensor.shape()?.rows_and_columns(1)?;
        operation.transposed = Some(Matrix::new(bytes.address, bytes.dtype, rows, columns));
    }
    // SAFETY: the operands describe this function's arguments.
    unsafe { call.launch(&operation) }
}

#[pyfunction]
pub fn norm_backward<'py>(
    settings: Settings,
    x: Tensor<'py>,
    weight: Option<Tensor<'py>>,
    mean: Option<Tensor<'py>>,
    rstd: Tensor<'py>,
    dy: Tensor<'py>,
    dsum: Option<Tensor<'py>>,
    dx: Tensor<'py>,
    dweight: Option<Tensor<'py>>,
    dbias: Option<Tensor<'py>>,
) -> PyResult<()> {
    let mut call = Call::new(&x, settings.row_dims)?;
    let mut operation = NormBackward::new(
        settings.norm(),
        call.matrix("input", &x, Read)?,
        call.matrix("dy", &dy, Read)?,
        call.array("rstd", &rstd, Read)?,
        call.matrix("dx", &dx, Write)?,
    );
    operation.weight_offset = settings.weight_offset;
    operation.rounding = settings.rounding();
    operation.weight = call.optional_array("weight", &weight, Read)?;
    operation.mean = call.optional_array("mean", &mean, Read)?;
    operation.dsum = call.optional_matrix("dsum", &dsum, Read)?;
    operation.dweight = call.optional_array("dweight", &dweight, Write)?;
    operation.dbias = call.optional_array("dbias", &dbias, Write)?;
    operation.workspace = call.workspace(&operation)?;
    // SAFETY: the operands describe this function's arguments.
    unsafe { call.launch(&operation) }
}
