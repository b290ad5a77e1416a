//! Launches any operation by its name, so that a new one needs no code here.

use crate::{
    call::Call,
    error::exception,
    layout::{self, Dimension},
    torch::{self, Allocator, Tensor},
};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    pybacked::PyBackedStr,
    types::{PyBool, PyDict, PyInt, PyTuple},
};
use rowfuse::{DType, raw::Array};
use rowfuse_ops::{AnyOperation, Extent, Operand};

/// Settings that change from call to call, as a temperature may, must not fill the memory.
const REMEMBERED_SETTINGS: usize = 256;

/// The fields of `Parameter` in `_core/launch.py`.
#[derive(FromPyObject)]
struct Parameter {
    name: String,
    is_transposed: bool,
    /// Of an output that the call can allocate.
    shape: Option<Shape>,
}

#[derive(FromPyObject)]
enum Shape {
    /// That of the argument at this place.
    Like(usize),
    /// The first argument's rows, each with a value for each row of the argument at this place.
    Product((usize,)),
    /// A value for each row, or a single one.
    Values(String),
}

/// An operation with its settings, and no operands yet.
#[pyclass(frozen)]
struct Template {
    operation: Box<dyn AnyOperation>,
    row_dims: usize,
    is_tuned: bool,
    head_size: usize,
    /// The operand of each parameter, with its place in the operation's declaration.
    operands: Vec<(usize, Operand)>,
    workspace: Option<usize>,
}

impl Template {
    fn tensor<'py>(&self, given: Bound<'py, PyAny>, of: &Parameter) -> PyResult<Tensor<'py>> {
        let mut tensor = Tensor::new(given)?;
        if let [_, _, (width, stride)] = tensor.memory.dimensions[..]
            && of.is_transposed
            && self.head_size > 0
            && width % self.head_size == 0
        {
            let size = self.head_size;
            tensor.memory.dimensions[2] = (width / size, stride * size as i64);
            tensor.memory.dimensions.push((size, stride));
            return Ok(tensor);
        }
        tensor.transposed_if(of.is_transposed)
    }
}

/// `kernel` in `_core/launch.py` says how to call it.
#[pyclass(frozen)]
pub struct Kernel {
    name: String,
    parameters: Vec<Parameter>,
    first_output: usize,
    /// Gives a template's `row_dims`, `is_tuned` and `head_size`, and the operation's settings in JSON.
    describe: Py<PyAny>,
    /// Serves fake tensors.
    pretend: Py<PyAny>,
    templates: Py<PyDict>,
}

type Arguments<'py> = Vec<Option<Bound<'py, PyAny>>>;

#[pymethods]
impl Kernel {
    #[new]
    fn new(
        py: Python<'_>,
        name: String,
        parameters: Vec<Parameter>,
        first_output: usize,
        describe: Py<PyAny>,
        pretend: Py<PyAny>,
    ) -> Self {
        Self {
            name,
            parameters,
            first_output,
            describe,
            pretend,
            templates: PyDict::new(py).unbind(),
        }
    }

    #[pyo3(signature = (settings, /, *in_order, **by_name))]
    fn __call__<'py>(
        &self,
        settings: &Bound<'py, PyAny>,
        in_order: &Bound<'py, PyTuple>,
        by_name: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, mut arguments) = (settings.py(), self.bind(in_order, by_name)?);
        let first = arguments[0].clone();
        let first = first.ok_or_else(|| PyTypeError::new_err("the input is missing"))?;
        if torch::is_fake(&first)? {
            return self.pretend.bind(py).call1((settings, arguments));
        }
        let template = self.template(settings)?;
        self.launch(template.get(), first, &mut arguments)?;
        Ok(PyTuple::new(py, &arguments[self.first_output..])?.into_any())
    }
}

impl Kernel {
    /// A call from Rust, on real tensors. It gives the first outputs.
    pub fn outputs<'py, const COUNT: usize>(
        &self,
        settings: &Bound<'py, PyAny>,
        operands: &[&Bound<'py, PyAny>],
    ) -> PyResult<[Bound<'py, PyAny>; COUNT]> {
        let mut arguments = Vec::with_capacity(self.parameters.len());
        arguments.extend(operands.iter().map(|it| given((*it).clone())));
        arguments.resize(self.parameters.len(), None);
        let template = self.template(settings)?;
        self.launch(template.get(), operands[0].clone(), &mut arguments)?;
        let none = || settings.py().None().into_bound(settings.py());
        let output = |place: usize| arguments[self.first_output + place].take();
        Ok(std::array::from_fn(output).map(|it: Option<_>| it.unwrap_or_else(none)))
    }

    /// One for each parameter.
    fn bind<'py>(
        &self,
        in_order: &Bound<'py, PyTuple>,
        by_name: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Arguments<'py>> {
        if in_order.len() > self.parameters.len() {
            return Err(PyTypeError::new_err("too many operands"));
        }
        let mut arguments = Vec::with_capacity(self.parameters.len());
        arguments.extend(in_order.iter().map(given));
        arguments.resize(self.parameters.len(), None);
        for (name, argument) in by_name.into_iter().flatten() {
            let name: PyBackedStr = name.extract()?;
            let place = self.parameters.iter().position(|it| it.name == *name);
            arguments[place.ok_or_else(|| no_operand(&name))?] = given(argument);
        }
        Ok(arguments)
    }

    fn template<'py>(&self, settings: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Template>> {
        let py = settings.py();
        let templates = self.templates.bind(py);
        if let Some(known) = templates.get_item(settings)? {
            return Ok(known.cast_into()?);
        }
        let (row_dims, is_tuned, head_size, fields): (usize, bool, usize, PyBackedStr) =
            self.describe.bind(py).call1((settings,))?.extract()?;
        let fields = serde_json::from_str(&fields)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let named = rowfuse::operations().find(|it| it.name == self.name);
        let named =
            named.ok_or_else(|| PyValueError::new_err(format!("no operation {}", self.name)))?;
        let operation = (named.make)(fields).map_err(exception)?;

        let declared: Vec<Operand> = operation.operands().into_iter().map(|it| it.0).collect();
        let find = |Parameter { name, .. }: &Parameter| {
            let index = declared.iter().position(|it| it.name == name);
            index
                .map(|index| (index, declared[index]))
                .ok_or_else(|| no_operand(name))
        };
        let template = Template {
            operation,
            row_dims,
            is_tuned,
            head_size,
            operands: self.parameters.iter().map(find).collect::<PyResult<_>>()?,
            workspace: (declared.iter()).position(|it| it.extent == Extent::Workspace),
        };
        let template = Bound::new(py, template)?;
        if templates.len() >= REMEMBERED_SETTINGS {
            templates.clear();
        }
        templates.set_item(settings, &template)?;
        Ok(template)
    }

    /// Each request for an output is replaced by that output.
    fn launch<'py>(
        &self,
        template: &Template,
        first: Bound<'py, PyAny>,
        arguments: &mut Arguments<'py>,
    ) -> PyResult<()> {
        let first = template.tensor(first, &self.parameters[0])?;
        let mut call = Call::new(&first, template.row_dims)?;
        let allocator = Allocator::beside(&first)?;
        let mut operation = template.operation.clone();
        let (index, operand) = &template.operands[0];
        operation.put_operand(*index, call.operand(operand, &first)?);

        let mut others: Vec<Option<Tensor>> = vec![None; arguments.len() - 1];
        for (place, argument) in arguments.iter_mut().enumerate().skip(1) {
            let (parameter, (index, operand)) =
                (&self.parameters[place], &template.operands[place]);
            let Some(given) = argument.take() else {
                continue;
            };
            if operand.is_output()
                && operand.extent == Extent::One
                && given.is_exact_instance_of::<PyInt>()
            {
                let dtype = operand.types.allowed(DType::F32)[0];
                operation.put_operand(*index, Array::new(given.extract()?, dtype, 1).into());
                continue;
            }
            let tensor = match (&parameter.shape, Request::of(&given)?) {
                (Some(shape), Some(Request(dtype))) => {
                    let mut product = Vec::new();
                    let (sizes, usual): (&[Dimension], _) = match shape {
                        Shape::Like(0) => (&first.memory.dimensions, first.memory.dtype),
                        Shape::Like(model) => match &others[model - 1] {
                            Some(model) => (&model.memory.dimensions, model.memory.dtype),
                            None => continue,
                        },
                        Shape::Product((factor,)) => {
                            let factor = others[factor - 1].iter();
                            let columns = factor.flat_map(|it| it.memory.dimensions.first());
                            let rows = layout::split(&first.memory.dimensions, 1).0;
                            product.extend(rows.iter().chain(columns));
                            (&product, first.memory.dtype)
                        }
                        Shape::Values(count) if count == "rows" => {
                            let dimensions = &first.memory.dimensions;
                            (layout::split(dimensions, template.row_dims).0, None)
                        }
                        Shape::Values(_) => (&[], None),
                    };
                    let dtype = dtype.or(usual).unwrap_or(DType::F32);
                    allocator.empty(sizes, dtype, parameter.is_transposed)?
                }
                _ => template.tensor(given, parameter)?,
            };
            operation.put_operand(*index, call.operand(operand, &tensor)?);
            *argument = Some(tensor.object.clone());
            others[place - 1] = Some(tensor);
        }

        if template.is_tuned {
            call.tune(&mut *operation)?;
        }
        if let Some(index) = template.workspace
            && let Some(workspace) = call.workspace(&*operation, &allocator)?
        {
            operation.put_operand(index, workspace.into());
        }
        // SAFETY: the operands describe this function's arguments. Whoever gives an address
        // vouches that it is pinned memory that is never freed.
        unsafe { call.launch(&*operation) }
    }
}

/// `True`, or the dtype of an output to allocate.
struct Request(Option<DType>);

impl Request {
    fn of(argument: &Bound<PyAny>) -> PyResult<Option<Self>> {
        if argument.is_exact_instance_of::<PyBool>() {
            return Ok(Some(Self(None)));
        }
        Ok(torch::as_dtype(argument)?.map(|dtype| Self(Some(dtype))))
    }
}

/// `None` and `False` are absent.
fn given(argument: Bound<PyAny>) -> Option<Bound<PyAny>> {
    let no = PyBool::new(argument.py(), false);
    (!argument.is_none() && !argument.is(no)).then_some(argument)
}

fn no_operand(name: &str) -> PyErr {
    PyTypeError::new_err(format!("no operand `{name}`"))
}
