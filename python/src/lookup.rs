//! Short ways to reach Python's names, for code that runs many times in each layer.

use pyo3::{prelude::*, types::PyDict};

pub type Object<'py> = Bound<'py, PyAny>;

/// An attribute, or the return of its error.
macro_rules! attribute {
    ($object:expr, $name:literal) => {
        $object.getattr(pyo3::intern!($object.py(), $name))?
    };
}

/// An item of a dict, if it has one.
macro_rules! item {
    ($dict:expr, $name:literal) => {
        $dict.get_item(pyo3::intern!($dict.py(), $name))?
    };
}

/// A member of a module, which is looked up only once.
macro_rules! imported {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, $module, $name)?
    }};
}

pub(crate) use {attribute, imported, item};

pub fn vars<'py>(object: &Object<'py>) -> PyResult<Bound<'py, PyDict>> {
    Ok(attribute!(object, "__dict__").cast_into()?)
}

/// Python's own makes no exception for a missing attribute, and so takes a tenth of the time.
pub fn hasattr(object: &Object, name: &Object) -> PyResult<bool> {
    let hasattr = imported!(object.py(), "builtins", "hasattr");
    hasattr.call1((object, name))?.is_truthy()
}

pub fn unless_none(object: Object<'_>) -> Option<Object<'_>> {
    (!object.is_none()).then_some(object)
}
