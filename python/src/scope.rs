//! The steps that a rewritten forward takes most often. `_patch/scope.py` has the others.

use crate::{
    lazy::{self, Lazy},
    lookup::{Object, attribute, hasattr, imported, item, vars},
    module::{has_no_obstacle, is_our_norm, parameters},
};
use pyo3::{
    PyTraverseError, PyTypeInfo, PyVisit, intern,
    prelude::*,
    types::{PyDict, PyInt, PyList, PySuper, PyTuple},
};

/// A base of `EagerScope`. What is not usual goes on to the next base, `Scope`.
#[pyclass(subclass, frozen)]
pub struct UsualSteps {
    module: Py<PyAny>,
    head: Py<PyAny>,
    pending: Py<PyList>,
    /// In the second forward of a checkpoint, the obstacles that the first met, by module.
    met: Option<Py<PyDict>>,
    has_parts: bool,
    has_nodes: bool,
}

#[pymethods]
impl UsualSteps {
    #[new]
    fn new(module: Py<PyAny>, _site: Object, run: Object, parts: Object) -> PyResult<Self> {
        let met = match attribute!(run, "is_second").is_truthy()? {
            true => Some(attribute!(run, "met").cast_into()?.unbind()),
            false => None,
        };
        Ok(Self {
            module,
            head: attribute!(run, "head").unbind(),
            pending: attribute!(run, "pending").cast_into()?.unbind(),
            met,
            has_parts: parts.is_truthy()?,
            has_nodes: attribute!(run, "has_nodes").is_truthy()?,
        })
    }

    fn hold<'py>(&self, value: Object<'py>, variable: usize, uses: u8) -> PyResult<Object<'py>> {
        match value.cast::<Lazy>() {
            Ok(lazy) => Ok(Lazy::hold(lazy, variable, uses)),
            _ if lazy::is_lazy(&value)? => {
                value.call_method1(intern!(value.py(), "hold"), (variable, uses))
            }
            _ => Ok(value),
        }
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        let pending = self.pending.bind(py);
        for each in pending.to_tuple().iter().rev() {
            let waits = match each.cast::<Lazy>() {
                Ok(lazy) => lazy.borrow().waits(),
                _ => !attribute!(each, "is_absorbed").is_truthy()?,
            };
            if waits {
                lazy::force(each)?;
            }
        }
        pending.del_slice(0, pending.len())
    }

    fn forced_call<'py>(
        &self,
        function: Object<'py>,
        arguments: Object<'py>,
        keywords: Bound<'py, PyDict>,
    ) -> PyResult<Object<'py>> {
        for (name, value) in &keywords {
            if lazy::is_lazy(&value)? {
                keywords.set_item(name, lazy::force(value)?)?;
            }
        }
        let forced = arguments.try_iter()?.map(|it| lazy::force(it?));
        let forced = PyTuple::new(function.py(), forced.collect::<PyResult<Vec<_>>>()?)?;
        function.call(forced, Some(&keywords))
    }

    #[pyo3(signature = (owner, name, /, *arguments, **keywords))]
    fn method<'py>(
        this: &Bound<'py, Self>,
        owner: Object<'py>,
        name: Object<'py>,
        arguments: Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let py = this.py();
        let size = imported!(py, "torch", "Size");
        let is_a_size = |it: Object| {
            it.is_exact_instance_of::<PyInt>()
                || it.is_exact_instance_of::<PyTuple>()
                || it.is_exact_instance(size)
        };
        if owner.cast().is_ok_and(|it| Lazy::computed(it).is_none())
            && keywords.is_none_or(|it| it.is_empty())
            && imported!(py, "rowfuse._patch.lazy", "VIEWS").contains(&name)?
            && arguments.iter().all(is_a_size)
        {
            let view = imported!(py, "rowfuse._patch.lazy", "View");
            return view.call1((this, owner, name, arguments));
        }
        let all: Vec<_> = [owner, name].into_iter().chain(arguments).collect();
        let general = PySuper::new(&Self::type_object(py), this)?;
        attribute!(general, "method").call(PyTuple::new(py, all)?, keywords)
    }

    fn child<'py>(
        this: &Bound<'py, Self>,
        owner: Object<'py>,
        name: Object<'py>,
        x: Object<'py>,
    ) -> PyResult<Object<'py>> {
        let (py, steps) = (this.py(), this.get());
        let call = intern!(py, "call");
        let Some(module) = steps.own_child(&owner, &name)? else {
            return this.call_method1(call, (owner.getattr(name.cast()?)?, x));
        };
        let is_a_value = lazy::is_lazy(&x)? || x.is_instance(imported!(py, "torch", "Tensor"))?;
        let own = vars(&module)?;
        let is_leaf = item!(own, "_modules").map_or(Ok(false), |it| it.is_empty())?;
        if is_a_value && is_leaf && steps.is_clear(&module)? {
            if let Some(projection) = steps.projection(&module, &own)? {
                let linear = imported!(py, "rowfuse._patch.chains", "Linear");
                return linear.call1((this, x, module, projection));
            }
            if is_our_norm(&module)? {
                return imported!(py, "rowfuse._patch.chains", "Normed").call1((this, x, module));
            }
            let lazy = this.call_method1(intern!(py, "_of_one_input"), (&module, &x))?;
            if !lazy.is(py.NotImplemented()) {
                return Ok(lazy);
            }
        }
        this.call_method1(call, (module, x))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.module)?;
        visit.call(&self.head)?;
        visit.call(&self.pending)?;
        visit.call(&self.met)
    }
}

impl UsualSteps {
    /// `owner.name`, without the time that a module takes to find its child.
    fn own_child<'py>(
        &self,
        owner: &Object<'py>,
        name: &Object<'py>,
    ) -> PyResult<Option<Object<'py>>> {
        if !self.has_parts || !owner.is(&self.module) || hasattr(&owner.get_type(), name)? {
            return Ok(None);
        }
        let Ok(children) = attribute!(owner, "_modules").cast_into::<PyDict>() else {
            return Ok(None);
        };
        let child = children.get_item(name)?;
        Ok(child.filter(|it| !it.is_none() && !it.is(&self.head)))
    }

    fn is_clear(&self, module: &Object) -> PyResult<bool> {
        match &self.met {
            Some(met) => Ok(!met.bind(module.py()).contains(module.as_ptr().addr())?),
            None => has_no_obstacle(module),
        }
    }

    /// That of a plain linear in training.
    fn projection<'py>(
        &self,
        module: &Object<'py>,
        own: &Bound<'py, PyDict>,
    ) -> PyResult<Option<Object<'py>>> {
        let py = module.py();
        if self.has_nodes
            && module.is_exact_instance(imported!(py, "torch.nn", "Linear"))
            && let Some(held) = parameters(own)?
            && let (Some(weight), Some(bias)) = (item!(held, "weight"), item!(held, "bias"))
            && (attribute!(module, "training").is_truthy()? || crate::torch::is_grad_enabled(py)?)
        {
            let kind = imported!(py, "rowfuse._ops.linears", "Projection");
            return kind.call1((weight, bias)).map(Some);
        }
        Ok(None)
    }
}
