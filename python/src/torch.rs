//! All that the module asks of PyTorch.

use crate::layout::Dimension;
use pyo3::{
    exceptions::PyTypeError,
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{IntoPyDict, PyTuple},
};
use rowfuse::DType;

const DTYPE_NAMES: [(&str, DType); 8] = [
    ("bfloat16", DType::Bf16),
    ("float32", DType::F32),
    ("float16", DType::F16),
    ("int64", DType::I64),
    ("int32", DType::I32),
    ("uint8", DType::U8),
    ("float8_e4m3fn", DType::E4M3),
    ("float8_e5m2", DType::E5M2),
];

/// Where a tensor's memory is.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Cuda(u32),
    Cpu,
    Elsewhere,
}

/// A `torch.Tensor`.
#[derive(Clone, FromPyObject, IntoPyObject)]
pub struct Tensor<'py>(Bound<'py, PyAny>);

impl<'py> Tensor<'py> {
    pub fn py(&self) -> Python<'py> {
        self.0.py()
    }

    pub fn place(&self) -> PyResult<Place> {
        let py = self.py();
        Ok(if self.0.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            Place::Cuda(self.0.call_method0(intern!(py, "get_device"))?.extract()?)
        } else if self.0.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            Place::Cpu
        } else {
            Place::Elsewhere
        })
    }

    pub fn device_name(&self) -> PyResult<String> {
        Ok(self.0.getattr("device")?.to_string())
    }

    pub fn address(&self) -> PyResult<u64> {
        let address = self.0.call_method0(intern!(self.py(), "data_ptr"))?;
        address.extract()
    }

    /// Whether this is a `Tensor` or `Parameter` itself, and not nested.
    pub fn is_plain(&self) -> PyResult<bool> {
        static TENSOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        static PARAMETER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (py, class) = (self.py(), self.0.get_type());
        let known = class.is(TENSOR.import(py, "torch", "Tensor")?)
            || class.is(PARAMETER.import(py, "torch.nn", "Parameter")?);
        Ok(known && !self.0.getattr(intern!(py, "is_nested"))?.is_truthy()?)
    }

    pub fn requires_grad(&self) -> PyResult<bool> {
        let answer = self.0.getattr(intern!(self.py(), "requires_grad"))?;
        answer.is_truthy()
    }

    pub fn known_dtype(&self) -> PyResult<Option<DType>> {
        let dtype = self.0.getattr(intern!(self.py(), "dtype"))?;
        let known = dtypes(self.py())?.iter().find(|(each, _)| dtype.is(each));
        Ok(known.map(|(_, known)| *known))
    }

    /// `argument` names the tensor if no kernel takes its type.
    pub fn dtype(&self, argument: &str) -> PyResult<DType> {
        let Some(known) = self.known_dtype()? else {
            let dtype = self.0.getattr("dtype")?;
            let message = format!("`{argument}` has dtype {dtype}, which no kernel takes");
            return Err(PyTypeError::new_err(message));
        };
        Ok(known)
    }

    pub fn numel(&self) -> PyResult<usize> {
        self.0.call_method0(intern!(self.py(), "numel"))?.extract()
    }

    pub fn shape(&self) -> PyResult<Shape<'py>> {
        let sizes = self.0.getattr(intern!(self.py(), "shape"))?;
        Ok(Shape(sizes.cast_into()?))
    }

    pub fn dimensions(&self) -> PyResult<Vec<Dimension>> {
        let sizes: Vec<usize> = self.shape()?.0.extract()?;
        let strides = self.0.call_method0(intern!(self.py(), "stride"))?;
        let strides: Vec<i64> = strides.extract()?;
        Ok(sizes.into_iter().zip(strides).collect())
    }

    pub fn is_contiguous(&self) -> PyResult<bool> {
        let answer = self.0.call_method0(intern!(self.py(), "is_contiguous"))?;
        answer.is_truthy()
    }

    pub fn contiguous(&self) -> PyResult<Self> {
        let copy = self.0.call_method0(intern!(self.py(), "contiguous"));
        copy.map(Self)
    }

    pub fn copy_from(&self, source: &Self) -> PyResult<()> {
        self.0.call_method1("copy_", (&source.0,)).map(drop)
    }

    /// An uninitialised vector on this tensor's device, from PyTorch's allocator.
    pub fn new_empty(&self, len: usize, dtype: DType) -> PyResult<Self> {
        let py = self.py();
        let dtype = dtypes(py)?.iter().find(|(_, each)| *each == dtype);
        let keywords = [(intern!(py, "dtype"), dtype.map(|(dtype, _)| dtype))].into_py_dict(py)?;
        let new_empty = intern!(py, "new_empty");
        let vector = self.0.call_method(new_empty, (len,), Some(&keywords));
        vector.map(Self)
    }

    pub fn empty_like(&self) -> PyResult<Self> {
        static EMPTY_LIKE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let empty_like = EMPTY_LIKE.import(self.py(), "torch", "empty_like")?;
        empty_like.call1((&self.0,)).map(Self)
    }
}

/// A `torch.Size`.
pub struct Shape<'py>(Bound<'py, PyTuple>);

impl Shape<'_> {
    pub fn dims(&self) -> usize {
        self.0.len()
    }

    /// The number of rows and of columns, if the last `row_dims` dimensions make one row.
    pub fn rows_and_columns(&self, row_dims: usize) -> PyResult<(usize, usize)> {
        let outer_dims = self.dims().saturating_sub(row_dims);
        let (mut rows, mut columns) = (1, 1);
        for (index, size) in self.0.iter_borrowed().enumerate() {
            let size: usize = size.extract()?;
            if index < outer_dims {
                rows *= size;
            } else {
                columns *= size;
            }
        }
        Ok((rows, columns))
    }
}

pub fn is_grad_enabled(py: Python<'_>) -> PyResult<bool> {
    static GETTER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let getter = GETTER.import(py, "torch", "is_grad_enabled")?;
    getter.call0()?.is_truthy()
}

/// The `cudaStream_t` that is current on a device, for this thread.
pub fn current_stream(py: Python<'_>, ordinal: u32) -> PyResult<usize> {
    static GETTER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let getter = GETTER.import(py, "torch._C", "_cuda_getCurrentRawStream")?;
    getter.call1((ordinal,))?.extract()
}

fn dtypes(py: Python<'_>) -> PyResult<&Vec<(Py<PyAny>, DType)>> {
    static DTYPES: PyOnceLock<Vec<(Py<PyAny>, DType)>> = PyOnceLock::new();
    DTYPES.get_or_try_init(py, || {
        let torch = py.import("torch")?;
        let find = |&(name, dtype)| Ok((torch.getattr(name)?.unbind(), dtype));
        DTYPE_NAMES.iter().map(find).collect()
    })
}
