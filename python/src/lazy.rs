//! The state of a lazy value. `_patch/lazy.py` says what one is, and has the same in `Traceable`.

use crate::lookup::{Object, attribute, imported, unless_none};
use pyo3::{
    PyTraverseError, PyVisit, intern,
    prelude::*,
    types::{PyList, PyTuple},
};
use std::mem;

/// As in `_patch/lazy.py`.
const ADDED: u8 = 2;

/// No borrow of one is held while Python runs, since any value may reach any other.
#[pyclass(subclass)]
#[derive(Default)]
pub struct Lazy {
    #[pyo3(get)]
    scope: Option<Py<PyAny>>,
    #[pyo3(get, set)]
    operands: Option<Py<PyTuple>>,
    #[pyo3(get, set)]
    value: Option<Py<PyAny>>,
    #[pyo3(get, set)]
    holds: i64,
    claims: Vec<(usize, u8)>,
    #[pyo3(get, set)]
    pub is_absorbed: bool,
    /// Of a norm: whether nothing else can write to its input.
    #[pyo3(get)]
    pub owns_input: bool,
}

#[pymethods]
impl Lazy {
    #[new]
    #[pyo3(signature = (*_arguments))]
    fn new(_arguments: &Bound<PyTuple>) -> Self {
        Self {
            holds: 1,
            ..Self::default()
        }
    }

    #[pyo3(signature = (scope, *operands))]
    fn __init__(this: &Bound<Self>, scope: Object, operands: Bound<PyTuple>) -> PyResult<()> {
        let pending = attribute!(scope, "pending");
        pending.cast::<PyList>()?.append(this)?;
        let owns_input = normed(this)?.is_some() && is_new_and_private(operands.get_item(0)?)?;
        let mut lazy = this.borrow_mut();
        lazy.owns_input = owns_input;
        (lazy.scope, lazy.operands) = (Some(scope.unbind()), Some(operands.unbind()));
        Ok(())
    }

    pub fn get<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        if let Some(value) = Self::computed(this) {
            return Ok(value);
        }
        let value = this.call_method0(intern!(this.py(), "compute"))?;
        let given = unless_none(value.clone()).map(Bound::unbind);
        let earlier = mem::replace(&mut this.borrow_mut().value, given);
        let none = PyTuple::empty(this.py()).unbind();
        let operands = this.borrow_mut().operands.replace(none);
        drop((earlier, operands));
        Ok(value)
    }

    #[pyo3(signature = (consumers, other_use = 0))]
    pub fn is_only_for(&self, consumers: i64, other_use: u8) -> bool {
        let mut ahead = self.claims.iter().map(|(_, uses)| *uses);
        ahead.all(|uses| uses == 0 || uses == other_use)
            && self.holds == consumers
            && self.value.is_none()
    }

    fn take<'py>(
        this: &Bound<'py, Self>,
        variable: usize,
        kind_of_use: u8,
        later_uses: u8,
    ) -> PyResult<Object<'py>> {
        if let Some(value) = Self::computed(this) {
            return Ok(value);
        }
        // A sum that is added stays free to become a result of the norm that reads it too.
        if kind_of_use == ADDED && attribute!(this, "is_a_sum").is_truthy()? {
            this.borrow_mut().claim(variable, later_uses | ADDED, 0);
        } else {
            this.borrow_mut().claim(variable, later_uses, 1);
        }
        Ok(this.clone().into_any())
    }

    pub fn hold<'py>(this: &Bound<'py, Self>, variable: usize, uses: u8) -> Object<'py> {
        Self::computed(this).unwrap_or_else(|| {
            this.borrow_mut().claim(variable, uses, -1);
            this.clone().into_any()
        })
    }

    fn narrow(&mut self, fewer: &Bound<PyTuple>) -> PyResult<()> {
        for (claimant, uses) in &mut self.claims {
            for pair in fewer.iter_borrowed() {
                let (variable, remaining): (usize, u8) = pair.extract()?;
                if variable == *claimant {
                    *uses &= remaining;
                }
            }
        }
        Ok(())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.scope)?;
        visit.call(&self.operands)?;
        visit.call(&self.value)
    }

    fn __clear__(&mut self) {
        (self.scope, self.operands, self.value) = (None, None, None);
    }
}

impl Lazy {
    pub fn computed<'py>(this: &Bound<'py, Self>) -> Option<Object<'py>> {
        let lazy = this.borrow();
        lazy.value.as_ref().map(|it| it.bind(this.py()).clone())
    }

    pub fn operand<'py>(this: &Bound<'py, Self>, place: usize) -> PyResult<Object<'py>> {
        let (py, lazy) = (this.py(), this.borrow());
        let operands = lazy.operands.as_ref().map(|it| it.bind(py).clone());
        operands
            .unwrap_or_else(|| PyTuple::empty(py))
            .get_item(place)
    }

    pub fn waits(&self) -> bool {
        self.value.is_none() && !self.is_absorbed
    }

    fn claim(&mut self, variable: usize, uses: u8, more_holds: i64) {
        self.holds += more_holds;
        self.claims.retain(|(claimant, _)| *claimant != variable);
        self.claims.push((variable, uses));
    }
}

fn of_kind<'py>(value: &Object<'py>, kind: &Object) -> Option<Bound<'py, Lazy>> {
    value
        .is_exact_instance(kind)
        .then(|| value.cast().ok().cloned())?
}

pub fn view<'py>(value: &Object<'py>) -> PyResult<Option<Bound<'py, Lazy>>> {
    Ok(of_kind(
        value,
        imported!(value.py(), "rowfuse._patch.lazy", "View"),
    ))
}

pub fn normed<'py>(value: &Object<'py>) -> PyResult<Option<Bound<'py, Lazy>>> {
    Ok(of_kind(
        value,
        imported!(value.py(), "rowfuse._patch.chains", "Normed"),
    ))
}

/// Whether it will be a tensor of its own, or a view of one, that has only one reader.
fn is_new_and_private(mut value: Object) -> PyResult<bool> {
    while value
        .cast::<Lazy>()
        .is_ok_and(|it| it.borrow().is_only_for(1, 0))
    {
        let Some(view) = view(&value)? else {
            let kinds = imported!(value.py(), "rowfuse._patch.chains", "NEW_TENSORS");
            return kinds.contains(value.get_type());
        };
        value = Lazy::operand(&view, 0)?;
    }
    Ok(false)
}

/// Of either implementation.
pub fn is_lazy(value: &Object) -> PyResult<bool> {
    imported!(value.py(), "rowfuse._patch.lazy", "LAZY").contains(value.get_type())
}

pub fn force(value: Object<'_>) -> PyResult<Object<'_>> {
    match value.cast::<Lazy>() {
        Ok(lazy) => Lazy::get(lazy),
        _ if is_lazy(&value)? => value.call_method0(intern!(value.py(), "get")),
        _ => Ok(value),
    }
}
