//! The settings that say how an operation uses the GPU.

use pyo3::{exceptions::PyValueError, prelude::*};
use rowfuse::LaunchOptions;

pub fn launch_options(
    batch_invariant: &Bound<PyAny>,
    sm_margin: &Bound<PyAny>,
) -> PyResult<LaunchOptions> {
    let mut options = LaunchOptions::default();
    options.batch_invariant = batch_invariant.is_truthy()?;
    options.sm_margin = sm_margin.extract().map_err(|_| {
        let message = format!("`sm_margin` is {sm_margin}, but must count multiprocessors");
        PyValueError::new_err(message)
    })?;
    Ok(options)
}
