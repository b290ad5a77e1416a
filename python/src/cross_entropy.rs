//! Cross-entropy. The classes are the last dimension of the logits.

use crate::{
    call::{
        Access::{Read, Write},
        Call,
    },
    options::launch_options,
    torch::{Allocator, Tensor},
};
use pyo3::{exceptions::PyValueError, prelude::*, pybacked::PyBackedStr, types::PyInt};
use rowfuse::{
    DType, LaunchOptions, LossOptions, Reduction,
    raw::{Array, CrossEntropy, CrossEntropyBackward},
};

/// The fields of `LossSettings` in `_settings.py`.
#[derive(FromPyObject)]
pub struct Settings<'py> {
    reduction: PyBackedStr,
    ignore_index: i64,
    label_smoothing: f32,
    z_loss: f32,
    softcap: Option<f32>,
    batch_invariant: Bound<'py, PyAny>,
    sm_margin: Bound<'py, PyAny>,
}

impl Settings<'_> {
    fn launch_options(&self) -> PyResult<LaunchOptions> {
        launch_options(&self.batch_invariant, &self.sm_margin)
    }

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

/// `bad_target` is a tensor, or the address of an i32 in pinned host memory that is never freed.
#[pyfunction]
#[pyo3(signature = (settings, logits, target, weight, loss, lse, gradient, bad_target, divisor = None, expected_upstream = None, denominator = None))]
pub fn cross_entropy<'py>(
    settings: Settings<'py>,
    logits: Tensor<'py>,
    target: Tensor<'py>,
    weight: Option<Tensor<'py>>,
    loss: Tensor<'py>,
    lse: Option<Tensor<'py>>,
    gradient: Option<Tensor<'py>>,
    bad_target: Option<Bound<'py, PyAny>>,
    divisor: Option<Tensor<'py>>,
    expected_upstream: Option<f32>,
    denominator: Option<Tensor<'py>>,
) -> PyResult<()> {
    let mut call = Call::new(&logits, 1)?;
    let mut operation = CrossEntropy::new(
        call.matrix("input", &logits, Read)?,
        call.array("target", &target, Read)?,
        call.array("loss", &loss, Write)?,
    );
    operation.loss_options = settings.options()?;
    operation.options = settings.launch_options()?;
    operation.class_weights = call.optional_array("weight", &weight, Read)?;
    operation.lse = call.optional_array("lse", &lse, Write)?;
    operation.gradient = call.optional_matrix("gradient", &gradient, Write)?;
    operation.divisor = call.optional_array("divisor", &divisor, Read)?;
    operation.expected_upstream = expected_upstream;
    operation.denominator = call.optional_array("denominator", &denominator, Write)?;
    operation.bad_target = match &bad_target {
        None => None,
        Some(address) if address.is_exact_instance_of::<PyInt>() => {
            Some(Array::new(address.extract()?, DType::I32, 1))
        }
        Some(tensor) => Some(call.array("bad_target", &tensor.extract()?, Write)?),
    };
    // A backward must be able to give an early gradient the same bits, which takes the default plan.
    if gradient.is_none() {
        call.tune(&mut operation)?;
    }
    operation.workspace = call.workspace(&operation, &Allocator::beside(&logits)?)?;
    // SAFETY: the operands describe this function's arguments.
    unsafe { call.launch(&operation) }
}

/// With `expected`, `gradient` holds the result for that upstream gradient. `seen` is the address of
/// an f32 in pinned host memory that is never freed.
#[pyfunction]
#[pyo3(signature = (settings, logits, target, weight, lse, upstream, gradient, divisor = None, expected = None, seen = None))]
pub fn cross_entropy_backward<'py>(
    settings: Settings<'py>,
    logits: Tensor<'py>,
    target: Tensor<'py>,
    weight: Option<Tensor<'py>>,
    lse: Tensor<'py>,
    upstream: Tensor<'py>,
    gradient: Tensor<'py>,
    divisor: Option<Tensor<'py>>,
    expected: Option<f32>,
    seen: Option<u64>,
) -> PyResult<()> {
    let mut call = Call::new(&logits, 1)?;
    let mut operation = CrossEntropyBackward::new(
        call.matrix("input", &logits, Read)?,
        call.array("target", &target, Read)?,
        call.array("lse", &lse, Read)?,
        call.matrix("gradient", &gradient, Write)?,
    );
    operation.loss_options = settings.options()?;
    operation.options = settings.launch_options()?;
    operation.class_weights = call.optional_array("weight", &weight, Read)?;
    operation.upstream = Some(call.array("upstream", &upstream, Read)?);
    operation.divisor = call.optional_array("divisor", &divisor, Read)?;
    (operation.holds_unit_gradient, operation.expected_upstream) = (expected.is_some(), expected);
    operation.upstream_seen = seen.map(|address| Array::new(address, DType::F32, 1));
    if expected.is_none() {
        call.tune(&mut operation)?;
    }
    operation.workspace = call.workspace(&operation, &Allocator::beside(&logits)?)?;
    // SAFETY: the operands describe this function's arguments.
    unsafe { call.launch(&operation) }
}
