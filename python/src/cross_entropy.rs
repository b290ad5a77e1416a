//! Cross-entropy. The classes are the last dimension of the logits.

use crate::{
    call::{
        Access::{Read, Write},
        Call,
    },
    torch::{Allocator, Tensor},
};
use pyo3::{exceptions::PyValueError, prelude::*, pybacked::PyBackedStr};
use rowfuse::{
    LossOptions, Reduction,
    raw::{CrossEntropy, CrossEntropyBackward},
};

/// The fields of `LossSettings` in `_settings.py`.
#[derive(FromPyObject)]
pub struct Settings {
    reduction: PyBackedStr,
    ignore_index: i64,
    label_smoothing: f32,
    z_loss: f32,
    softcap: Option<f32>,
}

impl Settings {
    fn options(&self) -> PyResult<LossOptions> {
        let mut options = LossOptions::default();
        options.reduction = match &*self.reduction {
            "none" => Reduction::None,
            "sum" => Reduction::Sum,
            "mean" => Reduction::Mean,
            other => return Err(PyValueError::new_err(format!("no `reduction` {other:?}"))),
        };
        options.ignore_index = self.ignore_index;
        options.label_smoothing = self.label_smoothing;
        options.z_loss = self.z_loss;
        options.softcap = self.softcap;
        Ok(options)
    }
}

#[pyfunction]
pub fn cross_entropy<'py>(
    settings: Settings,
    logits: Tensor<'py>,
    target: Tensor<'py>,
    weight: Option<Tensor<'py>>,
    loss: Tensor<'py>,
    lse: Option<Tensor<'py>>,
    gradient: Option<Tensor<'py>>,
    bad_target: Option<Tensor<'py>>,
) -> PyResult<()> {
    let mut call = Call::new(&logits, 1)?;
    let mut operation = CrossEntropy::new(
        call.matrix("input", &logits, Read)?,
        call.array("target", &target, Read)?,
        call.array("loss", &loss, Write)?,
    );
    operation.loss_options = settings.options()?;
    operation.class_weights = call.optional_array("weight", &weight, Read)?;
    operation.lse = call.optional_array("lse", &lse, Write)?;
    operation.gradient = call.optional_matrix("gradient", &gradient, Write)?;
    operation.bad_target = call.optional_array("bad_target", &bad_target, Write)?;
    operation.workspace = call.workspace(&operation, &Allocator::beside(&logits)?)?;
    // SAFETY: the operands describe this function's arguments.
    unsafe { call.launch(&operation) }
}

#[pyfunction]
pub fn cross_entropy_backward<'py>(
    settings: Settings,
    logits: Tensor<'py>,
    target: Tensor<'py>,
    weight: Option<Tensor<'py>>,
    lse: Tensor<'py>,
    upstream: Tensor<'py>,
    gradient: Tensor<'py>,
    holds_unit_gradient: bool,
) -> PyResult<()> {
    let mut call = Call::new(&logits, 1)?;
    let mut operation = CrossEntropyBackward::new(
        call.matrix("input", &logits, Read)?,
        call.array("target", &target, Read)?,
        call.array("lse", &lse, Read)?,
        call.matrix("gradient", &gradient, Write)?,
    );
    operation.loss_options = settings.options()?;
    operation.class_weights = call.optional_array("weight", &weight, Read)?;
    operation.upstream = Some(call.array("upstream", &upstream, Read)?);
    operation.holds_unit_gradient = holds_unit_gradient;
    operation.workspace = call.workspace(&operation, &Allocator::beside(&logits)?)?;
    // SAFETY: the operands describe this function's arguments.
    unsafe { call.launch(&operation) }
}
