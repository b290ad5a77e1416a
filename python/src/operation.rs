//! Any operation by its name, so that a new one needs no code here.

use crate::{
    call::{Access, Call},
    error::exception,
    layout::Freedom,
    torch::{Allocator, Tensor},
};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    pybacked::PyBackedStr,
    types::PyDict,
};
use rowfuse_ops::{AnyOperation, Extent, Operand};

/// An operation with its settings. A call gives it its operands by name, and launches it.
#[pyclass(frozen)]
pub struct Operation {
    template: Box<dyn AnyOperation>,
    operands: Vec<Operand>,
}

#[pymethods]
impl Operation {
    /// `settings` is a JSON object of the fields that are not operands.
    #[new]
    fn new(name: &str, settings: &str) -> PyResult<Self> {
        let named = rowfuse::operations().find(|it| it.name == name);
        let named = named.ok_or_else(|| PyValueError::new_err(format!("no operation {name}")))?;
        let settings = serde_json::from_str(settings)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let template = (named.make)(settings).map_err(exception)?;
        let operands = template.operands().into_iter().map(|(it, _)| it).collect();
        Ok(Self { template, operands })
    }

    /// The last `row_dims` dimensions of a matrix make one row.
    #[pyo3(signature = (row_dims = 1, **tensors))]
    fn __call__<'py>(&self, row_dims: usize, tensors: Option<&Bound<'py, PyDict>>) -> PyResult<()> {
        let mut given = Vec::new();
        for (name, tensor) in tensors
            .into_iter()
            .flatten()
            .filter(|(_, it)| !it.is_none())
        {
            let name: PyBackedStr = name.extract()?;
            given.push((self.index_of(&name)?, tensor.extract::<Tensor>()?));
        }
        self.launch(row_dims, &given)
    }
}

impl Operation {
    pub fn index_of(&self, name: &str) -> PyResult<usize> {
        let index = self.operands.iter().position(|it| it.name == name);
        index.ok_or_else(|| PyTypeError::new_err(format!("no operand `{name}`")))
    }

    /// Each tensor comes with the index of its operand.
    pub fn launch(&self, row_dims: usize, given: &[(usize, Tensor)]) -> PyResult<()> {
        let leader = given
            .iter()
            .find(|(index, _)| self.operands[*index].is_leader);
        let (_, leader) = leader.ok_or_else(|| PyTypeError::new_err("the input is missing"))?;

        let (mut call, mut operation) = (Call::new(leader, row_dims)?, self.template.clone());
        for (index, tensor) in given {
            let operand = self.operands[*index];
            let access = if operand.is_output() {
                Access::Write
            } else {
                Access::Read
            };
            let matrix = match operand.extent {
                Extent::Rows | Extent::Source | Extent::Table => {
                    call.matrix_within(Freedom::of(&operand), operand.name, tensor, access)?
                }
                _ => call.array(operand.name, tensor, access)?.into(),
            };
            operation.put_operand(*index, matrix);
        }
        call.tune(&mut *operation)?;
        if let Some(index) = self
            .operands
            .iter()
            .position(|it| it.extent == Extent::Workspace)
            && let Some(workspace) = call.workspace(&*operation, &Allocator::beside(leader)?)?
        {
            operation.put_operand(index, workspace.into());
        }
        // SAFETY: the operands describe this function's arguments.
        unsafe { call.launch(&*operation) }
    }
}
