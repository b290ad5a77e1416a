//! A plain norm's usual call and its node. A small one takes less time on the GPU than Python would.

use crate::{
    kernel::Kernel,
    lookup::{Object, attribute, imported, item, unless_none, vars},
    module::parameters,
    route::{RECORDED, UNRECORDED, are_companions, way},
    saving::save,
    torch,
};
use pyo3::{
    exceptions::PyTypeError,
    intern,
    prelude::*,
    types::{PyBool, PyString, PyTuple},
};

type Pair<'py> = (Object<'py>, Object<'py>);

/// The two functions of the node. A backward that is not usual goes on to the `Operator`'s own.
#[pyclass(frozen)]
pub struct NormNode {
    forward: Py<Kernel>,
    backward: Py<Kernel>,
    general_backward: Py<PyAny>,
    gradients: Py<PyAny>,
    simulates: bool,
}

#[pymethods]
impl NormNode {
    #[new]
    fn new(
        forward: Py<Kernel>,
        backward: Py<Kernel>,
        general_backward: Py<PyAny>,
        gradients: Py<PyAny>,
        simulates: bool,
    ) -> Self {
        Self {
            forward,
            backward,
            general_backward,
            gradients,
            simulates,
        }
    }

    fn forward<'py>(
        &self,
        ctx: Object<'py>,
        x: Object<'py>,
        weight: Object<'py>,
        bias: Object<'py>,
        residual: Object<'py>,
        settings: Object<'py>,
    ) -> PyResult<Pair<'py>> {
        let (py, centred) = (ctx.py(), attribute!(settings, "centred"));
        let yes = PyBool::new(py, true).to_owned().into_any();
        let operands = [&x, &weight, &bias, &residual, &yes, &yes, &centred, &yes];
        let [y, total, mean, rstd] = self.forward.get().outputs(&settings, &operands)?;
        let normalised = if total.is_none() { &x } else { &total };
        let kept = (normalised, weight, bias, py.None(), mean, rstd);
        save(&ctx, &kept.into_pyobject(py)?)?;
        ctx.setattr(intern!(py, "settings"), settings)?;
        ctx.setattr(intern!(py, "materialize_grads"), false)?;
        Ok((y, total))
    }

    fn backward<'py>(
        &self,
        ctx: Object<'py>,
        dy: Object<'py>,
        dsum: Object<'py>,
    ) -> PyResult<Object<'py>> {
        let (py, own) = (ctx.py(), vars(&ctx)?);
        if dy.is_none() {
            return self.general_backward.bind(py).call1((ctx, dy, dsum));
        }
        let has_hooks = item!(own, "watched").is_some();
        let tensors = match has_hooks {
            true => imported!(py, "rowfuse._core.autograd", "saved").call1((&ctx,))?,
            false => attribute!(ctx, "saved_tensors"),
        };
        let settings = attribute!(ctx, "settings");
        let [x, weight, bias, none, mean, rstd]: [Object; 6] = tensors.extract()?;
        let needed = attribute!(ctx, "needs_input_grad").cast_into::<PyTuple>()?;
        // The forward has checked what it saved, but a hook may give back anything.
        let read = [&dy, &dsum, &x, &weight, &mean, &rstd];
        if way(&read[..if has_hooks { 6 } else { 2 }], self.simulates)? != UNRECORDED
            || !attribute!(x, "dtype").is(attribute!(dy, "dtype"))
        {
            let given = (settings, needed.get_slice(0, 4), tensors, (dy, dsum));
            let found = self.gradients.bind(py).call1(given)?.try_iter()?;
            let found = found.chain([Ok(none)]).collect::<PyResult<Vec<_>>>()?;
            return Ok(PyTuple::new(py, found)?.into_any());
        }
        let dbias = match needed.get_item(2)?.is_truthy()? {
            true => bias.call_method1(intern!(py, "new_empty"), (attribute!(bias, "shape"),))?,
            false => none.clone(),
        };
        let (yes, dweight) = (PyBool::new(py, true).to_owned(), needed.get_item(1)?);
        let (inputs, outputs) = (
            [&x, &dy, &dsum, &weight, &mean, &rstd],
            [yes.as_any(), &none, &dweight, &dbias],
        );
        let operands = [&inputs[..], &outputs].concat();
        let [dx, _, dweight, dbias] = self.backward.get().outputs(&settings, &operands)?;
        let dresidual = needed.get_item(3)?.is_truthy()?.then(|| dx.clone());
        let found = (dx, dweight, dbias, dresidual, none);
        Ok(found.into_pyobject(py)?.into_any())
    }
}

/// Gives the result of `rms_norm` or `layer_norm`, or None if the call needs Python's checks.
#[pyclass(frozen)]
pub struct UsualNorm {
    kernel: Py<Kernel>,
    record: Py<PyAny>,
    usual_settings: Py<PyAny>,
    simulates: bool,
}

#[pymethods]
impl UsualNorm {
    #[new]
    fn new(
        kernel: Py<Kernel>,
        record: Py<PyAny>,
        usual_settings: Py<PyAny>,
        simulates: bool,
    ) -> Self {
        Self {
            kernel,
            record,
            usual_settings,
            simulates,
        }
    }

    /// `tensors` are the input, the weight, the bias and the residual.
    fn call<'py>(
        &self,
        centred: bool,
        shape: Object<'py>,
        tensors: [Object<'py>; 4],
        options: [Object<'py>; 5],
    ) -> PyResult<Option<Object<'py>>> {
        let (py, [x, weight, bias, residual]) = (shape.py(), tensors);
        let way = way(&[&x, &weight, &bias, &residual], self.simulates)?;
        if way == 0 || !are_companions(&x, &shape, &[&weight, &bias], &residual)? {
            return Ok(None);
        }
        let [eps, offset, rounding, invariant, margin] = options;
        let key = (
            centred,
            shape.len()?,
            eps,
            offset,
            rounding,
            invariant,
            margin,
        );
        let settings = match self.usual_settings.bind(py).call1(key) {
            // An option cannot be hashed.
            Err(error) if error.is_instance_of::<PyTypeError>(py) => None,
            found => unless_none(found?),
        };
        let Some(settings) = settings else {
            return Ok(None);
        };
        let (y, total): Pair = if way == RECORDED {
            let inputs = (x, weight, bias, residual, settings);
            self.record.bind(py).call1(inputs)?.extract()?
        } else {
            let yes = PyBool::new(py, true).to_owned().into_any();
            let operands = [&x, &weight, &bias, &residual, &yes, &yes];
            let [y, total] = self.kernel.get().outputs(&settings, &operands)?;
            (y, total)
        };
        Ok(Some(match total.is_none() {
            true => y,
            false => (y, total).into_pyobject(py)?.into_any(),
        }))
    }

    /// The same for one of our modules, unless autocast may widen the input.
    fn of_module<'py>(
        &self,
        module: Object<'py>,
        centred: bool,
        x: Object<'py>,
        residual: Object<'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let py = module.py();
        let held = parameters(&vars(&module)?)?;
        let (Some(held), false) = (held, torch::is_autocast(py)?) else {
            return Ok(None);
        };
        let parameter = |name: &Bound<'py, PyString>| {
            (held.get_item(name)?).map_or_else(|| module.getattr(name), Ok)
        };
        let weight = parameter(intern!(py, "weight"))?;
        let tensors = [x, weight, parameter(intern!(py, "bias"))?, residual];
        let options = [
            attribute!(module, "eps"),
            attribute!(module, "weight_offset"),
            attribute!(module, "rounding"),
            attribute!(module, "batch_invariant"),
            attribute!(module, "sm_margin"),
        ];
        let shape = attribute!(module, "normalized_shape");
        self.call(centred, shape, tensors, options)
    }
}
