//! All that the module asks of PyTorch.

use crate::{
    dlpack::{LARGEST_OFFSET, Memory, Place},
    error::python_name,
    layout::{self, Dimension},
    lookup::{attribute, imported},
};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{IntoPyDict, PyTuple},
};
use rowfuse::DType;

/// The types of the tensors that this module allocates.
const DTYPE_NAMES: [(DType, &str); 7] = [
    (DType::Bf16, "bfloat16"),
    (DType::F32, "float32"),
    (DType::F16, "float16"),
    (DType::U8, "uint8"),
    (DType::I32, "int32"),
    (DType::E4M3, "float8_e4m3fn"),
    (DType::E5M2, "float8_e5m2"),
];

/// A `torch.Tensor`, and its memory when the call began.
#[derive(Clone)]
pub struct Tensor<'py> {
    pub object: Bound<'py, PyAny>,
    pub memory: Memory,
    /// Whether dimensions 1 and 2 have changed places in `memory`, but not in `object`.
    is_transposed: bool,
}

impl<'py> Tensor<'py> {
    pub fn new(object: Bound<'py, PyAny>) -> PyResult<Self> {
        let memory = Memory::of(&object)?;
        Ok(Self {
            object,
            memory,
            is_transposed: false,
        })
    }

    /// As an operand, this is `transpose(1, 2)`, without the cost of PyTorch's view.
    pub fn transposed_if(mut self, condition: bool) -> PyResult<Self> {
        if condition && self.memory.place != Place::Elsewhere {
            transpose(&mut self.memory.dimensions)?;
            self.is_transposed = true;
        }
        Ok(self)
    }

    fn as_described(&self) -> PyResult<Bound<'py, PyAny>> {
        match self.is_transposed {
            true => self.object.call_method1("transpose", (1, 2)),
            false => Ok(self.object.clone()),
        }
    }

    pub fn py(&self) -> Python<'py> {
        self.object.py()
    }

    pub fn device_name(&self) -> PyResult<String> {
        Ok(self.object.getattr("device")?.to_string())
    }

    /// Whether there are elements and no memory: the storage was freed, or is autograd's zeros.
    pub fn lacks_memory(&self) -> PyResult<bool> {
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
            let argument = python_name(argument);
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

fn transpose(dimensions: &mut [Dimension]) -> PyResult<()> {
    let [_, one, other, ..] = dimensions else {
        return Err(PyValueError::new_err("too few dimensions to transpose"));
    };
    std::mem::swap(one, other);
    Ok(())
}

/// Whether it is a `Tensor` or a `Parameter` itself.
pub fn is_of_no_subclass(object: &Bound<PyAny>) -> PyResult<bool> {
    let py = object.py();
    Ok(object.is_exact_instance(imported!(py, "torch", "Tensor"))
        || object.is_exact_instance(imported!(py, "torch.nn", "Parameter")))
}

pub fn is_fake(tensor: &Bound<PyAny>) -> PyResult<bool> {
    Ok(tensor.is_exact_instance(imported!(tensor.py(), "torch._subclasses", "FakeTensor")))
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

    /// A tensor that is dense as an operand. Takes only the sizes from `dimensions`.
    pub fn empty(
        &self,
        dimensions: &[Dimension],
        dtype: DType,
        is_transposed: bool,
    ) -> PyResult<Tensor<'py>> {
        let (py, mut dimensions) = (self.neighbour.py(), layout::dense(dimensions));
        if is_transposed {
            transpose(&mut dimensions)?;
        }
        let dtype = torch_dtype(py, dtype)?;
        let sizes = PyTuple::new(py, dimensions.iter().map(|(size, _)| size))?;
        let strides = PyTuple::new(py, dimensions.iter().map(|(_, stride)| stride))?;
        Tensor::new(if let Some(direct) = self.direct {
            direct.bind(py).call1((sizes, strides, dtype))?
        } else {
            let keywords = [(intern!(py, "dtype"), dtype)].into_py_dict(py)?;
            let name = intern!(py, "new_empty_strided");
            (self.neighbour.object).call_method(name, (sizes, strides), Some(&keywords))?
        })?
        .transposed_if(is_transposed)
    }
}

/// Calls a function of `torch._C` that takes no arguments, and looks it up only once.
macro_rules! ask {
    ($py:expr, $name:literal) => {
        imported!($py, "torch._C", $name).call0()?
    };
}

pub fn is_autocast(py: Python<'_>) -> PyResult<bool> {
    ask!(py, "_is_any_autocast_enabled").is_truthy()
}

pub fn is_grad_enabled(py: Python<'_>) -> PyResult<bool> {
    ask!(py, "is_grad_enabled").is_truthy()
}

/// Whether a dispatch mode, a tracer or a transform needs to see this thread's calls.
#[pyfunction]
pub fn is_watched(py: Python<'_>) -> PyResult<bool> {
    let forward_ad = imported!(py, "torch.autograd", "forward_ad");
    let dual_level: i64 = attribute!(forward_ad, "_current_level").extract()?;
    Ok(dual_level >= 0
        || ask!(py, "_len_torch_dispatch_stack").is_truthy()?
        || ask!(py, "_is_tracing").is_truthy()?
        || ask!(py, "_are_functorch_transforms_active").is_truthy()?)
}

/// The `cudaStream_t` that is current on a device, for this thread.
pub fn current_stream(py: Python<'_>, ordinal: u32) -> PyResult<usize> {
    let getter = imported!(py, "torch._C", "_cuda_getCurrentRawStream");
    getter.call1((ordinal,))?.extract()
}

fn current_device(py: Python<'_>) -> PyResult<u32> {
    ask!(py, "_cuda_getDevice").extract()
}

/// `None` unless it is a `torch.dtype` that this module allocates.
pub fn as_dtype(object: &Bound<PyAny>) -> PyResult<Option<DType>> {
    for (dtype, _) in DTYPE_NAMES {
        if object.is(torch_dtype(object.py(), dtype)?) {
            return Ok(Some(dtype));
        }
    }
    Ok(None)
}

fn torch_dtype<'py>(py: Python<'py>, dtype: DType) -> PyResult<&'py Bound<'py, PyAny>> {
    static DTYPES: [PyOnceLock<Py<PyAny>>; DTYPE_NAMES.len()] = [const { PyOnceLock::new() }; _];
    let Some(index) = DTYPE_NAMES.iter().position(|(each, _)| *each == dtype) else {
        return Err(PyTypeError::new_err(format!("no result has dtype {dtype}")));
    };
    DTYPES[index].import(py, "torch", DTYPE_NAMES[index].1)
}
