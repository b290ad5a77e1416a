//! All that the module asks of PyTorch.

use crate::{
    dlpack::{Memory, Place},
    layout::{self, Dimension},
};
use pyo3::{
    exceptions::PyTypeError,
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{IntoPyDict, PyTuple},
};
use rowfuse::DType;
use std::convert::Infallible;

/// The types of the tensors that this module allocates.
const DTYPE_NAMES: [(DType, &str); 4] = [
    (DType::Bf16, "bfloat16"),
    (DType::F32, "float32"),
    (DType::F16, "float16"),
    (DType::U8, "uint8"),
];

/// A `torch.Tensor`, and its memory when the call began.
#[derive(Clone)]
pub struct Tensor<'py> {
    object: Bound<'py, PyAny>,
    pub memory: Memory,
    /// Two dimensions that have changed places in `memory`, but not in `object`.
    swapped: Option<(usize, usize)>,
}

impl<'py> Tensor<'py> {
    fn new(object: Bound<'py, PyAny>) -> PyResult<Self> {
        let memory = Memory::of(&object)?;
        Ok(Self {
            object,
            memory,
            swapped: None,
        })
    }

    /// As an operand, this is `transpose(one, other)`, without the cost of PyTorch's view.
    pub fn transposed(mut self, one: usize, other: usize) -> Self {
        debug_assert!(self.swapped.is_none());
        self.memory.dimensions.swap(one, other);
        self.swapped = Some((one, other));
        self
    }

    fn as_described(&self) -> PyResult<Bound<'py, PyAny>> {
        match self.swapped {
            Some(dims) => self.object.call_method1("transpose", dims),
            None => Ok(self.object.clone()),
        }
    }

    /// `None` for anything but a `Tensor` or `Parameter` itself.
    pub fn of_no_subclass(object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        static TENSOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        static PARAMETER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = object.py();
        let known = object.is_exact_instance(TENSOR.import(py, "torch", "Tensor")?)
            || object.is_exact_instance(PARAMETER.import(py, "torch.nn", "Parameter")?);
        known.then(|| Self::new(object.clone())).transpose()
    }

    pub fn py(&self) -> Python<'py> {
        self.object.py()
    }

    pub fn device_name(&self) -> PyResult<String> {
        Ok(self.object.getattr("device")?.to_string())
    }

    pub fn requires_grad(&self) -> PyResult<bool> {
        let answer = self.object.getattr(intern!(self.py(), "requires_grad"))?;
        answer.is_truthy()
    }

    /// Whether the memory holds the negatives of the values.
    pub fn is_neg(&self) -> PyResult<bool> {
        let answer = self.object.call_method0(intern!(self.py(), "is_neg"))?;
        answer.is_truthy()
    }

    pub fn resolve_neg(self) -> PyResult<Self> {
        if self.is_neg()? {
            return Self::new(self.object.call_method0("resolve_neg")?);
        }
        Ok(self)
    }

    /// Whether there are elements and no memory: the storage was freed, or is autograd's zeros.
    pub fn lacks_memory(&self) -> PyResult<bool> {
        // The address of such a tensor is just its offset. Real ones are seldom this low, so the
        // usual call asks Python nothing.
        const LARGEST_OFFSET: u64 = 1 << 40;
        if self.memory.address > LARGEST_OFFSET || layout::len(&self.memory.dimensions) == 0 {
            return Ok(false);
        }
        if self.memory.address == 0 {
            return Ok(true);
        }
        let storage = self.object.call_method0("untyped_storage")?;
        Ok(!storage.call_method0("nbytes")?.is_truthy()?)
    }

    /// `argument` names the tensor if no kernel takes its type.
    pub fn dtype(&self, argument: &str) -> PyResult<DType> {
        let Some(known) = self.memory.dtype else {
            let dtype = self.object.getattr("dtype")?;
            let message = format!("`{argument}` has dtype {dtype}, which no kernel takes");
            return Err(PyTypeError::new_err(message));
        };
        Ok(known)
    }

    pub fn contiguous(&self) -> PyResult<Self> {
        let contiguous = intern!(self.py(), "contiguous");
        Self::new(self.as_described()?.call_method0(contiguous)?)
    }

    pub fn copy_from(&self, source: &Self) -> PyResult<()> {
        let result = self
            .as_described()?
            .call_method1("copy_", (&source.object,));
        result.map(drop)
    }
}

impl<'py> FromPyObject<'_, 'py> for Tensor<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Self::new(object.to_owned())
    }
}

impl<'py> IntoPyObject<'py> for Tensor<'py> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = Infallible;

    fn into_pyobject(self, _: Python<'py>) -> Result<Self::Output, Infallible> {
        Ok(self.object)
    }
}

/// Makes uninitialised tensors on one device, from PyTorch's memory pool.
pub struct Allocator<'a, 'py> {
    /// A tensor of that device.
    neighbour: &'a Tensor<'py>,
    /// The function with which PyTorch's compiled code allocates. It skips the dispatcher, and so
    /// takes half the time, but knows only the current device.
    direct: Option<&'static Py<PyAny>>,
}

impl<'a, 'py> Allocator<'a, 'py> {
    pub fn beside(neighbour: &'a Tensor<'py>) -> PyResult<Self> {
        static CUDA: PyOnceLock<Option<Py<PyAny>>> = PyOnceLock::new();
        static CPU: PyOnceLock<Option<Py<PyAny>>> = PyOnceLock::new();
        let py = neighbour.py();
        let find = |name| py.import("torch._C._dynamo.guards")?.getattr(name);
        let direct = match neighbour.memory.place {
            Place::Cuda(ordinal) if ordinal == current_device(py)? => {
                CUDA.get_or_init(py, || find("_empty_strided_cuda").ok().map(Bound::unbind))
            }
            Place::Cpu => {
                CPU.get_or_init(py, || find("_empty_strided_cpu").ok().map(Bound::unbind))
            }
            _ => &None,
        };
        let direct = direct.as_ref();
        Ok(Self { neighbour, direct })
    }

    /// Takes only the sizes from `dimensions`.
    pub fn empty(&self, dimensions: &[Dimension], dtype: DType) -> PyResult<Tensor<'py>> {
        self.strided(&layout::dense(dimensions), dtype)
    }

    pub fn strided(&self, dimensions: &[Dimension], dtype: DType) -> PyResult<Tensor<'py>> {
        let py = self.neighbour.py();
        let dtype = torch_dtype(py, dtype)?;
        let sizes = PyTuple::new(py, dimensions.iter().map(|(size, _)| size))?;
        let strides = PyTuple::new(py, dimensions.iter().map(|(_, stride)| stride))?;
        Tensor::new(if let Some(direct) = self.direct {
            direct.bind(py).call1((sizes, strides, dtype))?
        } else {
            let keywords = [(intern!(py, "dtype"), dtype)].into_py_dict(py)?;
            let name = intern!(py, "new_empty_strided");
            (self.neighbour.object).call_method(name, (sizes, strides), Some(&keywords))?
        })
    }

    pub fn vector(&self, len: usize, dtype: DType) -> PyResult<Tensor<'py>> {
        self.empty(&[(len, 1)], dtype)
    }

    /// `argument` names the tensor if no kernel takes its type.
    pub fn like(&self, argument: &str, tensor: &Tensor) -> PyResult<Tensor<'py>> {
        self.empty(&tensor.memory.dimensions, tensor.dtype(argument)?)
    }
}

/// Calls a function of `torch._C` that takes no arguments, and looks it up only once.
macro_rules! ask {
    ($py:expr, $name:literal) => {{
        static FUNCTION: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        FUNCTION.import($py, "torch._C", $name)?.call0()?
    }};
}

pub fn is_grad_enabled(py: Python<'_>) -> PyResult<bool> {
    ask!(py, "is_grad_enabled").is_truthy()
}

/// Whether a dispatch mode, a tracer or a transform needs to see this thread's calls.
#[pyfunction]
pub fn is_watched(py: Python<'_>) -> PyResult<bool> {
    static FORWARD_AD: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let forward_ad = FORWARD_AD.import(py, "torch.autograd", "forward_ad")?;
    let dual_level: i64 = forward_ad
        .getattr(intern!(py, "_current_level"))?
        .extract()?;
    Ok(dual_level >= 0
        || ask!(py, "_len_torch_dispatch_stack").is_truthy()?
        || ask!(py, "_is_tracing").is_truthy()?
        || ask!(py, "_are_functorch_transforms_active").is_truthy()?)
}

/// The `cudaStream_t` that is current on a device, for this thread.
pub fn current_stream(py: Python<'_>, ordinal: u32) -> PyResult<usize> {
    static GETTER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let getter = GETTER.import(py, "torch._C", "_cuda_getCurrentRawStream")?;
    getter.call1((ordinal,))?.extract()
}

fn current_device(py: Python<'_>) -> PyResult<u32> {
    ask!(py, "_cuda_getDevice").extract()
}

fn torch_dtype<'py>(py: Python<'py>, dtype: DType) -> PyResult<&'py Bound<'py, PyAny>> {
    static DTYPES: [PyOnceLock<Py<PyAny>>; DTYPE_NAMES.len()] = [const { PyOnceLock::new() }; _];
    let Some(index) = DTYPE_NAMES.iter().position(|(each, _)| *each == dtype) else {
        return Err(PyTypeError::new_err(format!("no result has dtype {dtype}")));
    };
    DTYPES[index].import(py, "torch", DTYPE_NAMES[index].1)
}
