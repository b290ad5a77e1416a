//! Whether calls take their plans from the autotuner. One setting serves every thread, since a
//! backward runs on another than its forward.

use crate::error::exception;
use pyo3::prelude::*;
use rowfuse::{Plan, Stream, tune::Tuner};
use rowfuse_ops::AnyOperation;
use std::{
    path::PathBuf,
    sync::{Arc, PoisonError, RwLock},
};

#[pyclass(frozen)]
pub struct Tuning {
    tuner: Tuner,
    searches: bool,
}

#[pymethods]
impl Tuning {
    #[new]
    fn new(searches: bool, cache: Option<PathBuf>) -> Self {
        let tuner = cache.map_or_else(Tuner::new, Tuner::with_cache);
        Self { tuner, searches }
    }
}

static CURRENT: RwLock<Option<Arc<Py<Tuning>>>> = RwLock::new(None);

/// Returns the setting that this one replaces.
#[pyfunction]
pub fn set_tuning(py: Python<'_>, tuning: Option<Py<Tuning>>) -> Option<Py<Tuning>> {
    let mut current = CURRENT.write().unwrap_or_else(PoisonError::into_inner);
    std::mem::replace(&mut *current, tuning.map(Arc::new)).map(|it| it.clone_ref(py))
}

pub fn current() -> Option<Arc<Py<Tuning>>> {
    CURRENT
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .clone()
}

impl Tuning {
    pub fn plan(
        &self,
        py: Python<'_>,
        operation: &dyn AnyOperation,
        stream: &Stream,
    ) -> PyResult<Option<Plan>> {
        let find = || match self.searches {
            true => self.tuner.plan_any(operation, stream).map(Some),
            false => self.tuner.cached_any(operation, stream.device()),
        };
        py.detach(find).map_err(exception)
    }
}
