//! The library's errors as Python exceptions.

use pyo3::{
    PyErr,
    exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError},
};
use rowfuse::Error;

/// The raw interface's names for the arguments that Python names otherwise.
const PYTHON_NAMES: [(&str, &str); 7] = [
    ("x", "input"),
    ("logits", "input"),
    ("targets", "target"),
    ("class_weights", "weight"),
    // The caller's own tensors are outputs only in place.
    ("y", "input"),
    ("gradient", "input"),
    ("sum", "residual"),
];

pub fn python_name(operand: &str) -> &str {
    let names = PYTHON_NAMES.iter().find(|(raw, _)| *raw == operand);
    names.map_or(operand, |(_, python)| python)
}

pub fn exception(error: Error) -> PyErr {
    let rename = |message: String, (raw, python): &(&str, &str)| {
        message.replace(&format!("`{raw}`"), &format!("`{python}`"))
    };
    let message = PYTHON_NAMES.iter().fold(error.to_string(), rename);
    match error {
        Error::DType { .. } => PyTypeError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        _ if error.argument().is_some() => PyValueError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}
