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
#[derive(Clone, FromPyObject)]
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

    /// `argument` names the tensor if no kernel takes its type.
    pub fn dtype(&self, argument: &str) -> PyResult<DType> {
        let dtype = self.0.getattr(intern!(self.py(), "dtype"))?;
        let known = dtypes(self.py())?.iter().find(|(each, _)| dtype.is(each));
        known.map(|(_, known)| *known).ok_or_else(|| {
            PyTypeError::new_err(format!(
                "`{argument}` has dtype {dtype}, which no kernel takes"
            ))
        })
    }

    pub fn numel(&self) -> PyResult<usize> {
        self.0.call_method0(intern!(self.py(), "numel"))?.extract()
    }

    /// The number of rows and of columns, if the last `row_dims` dimensions make one row.
    pub fn rows_and_columns(&self, row_dims: usize) -> PyResult<(usize, usize)> {
        let shape = self.shape()?;
        let outer_dims = shape.len().saturating_sub(row_dims);
        let (mut rows, mut columns) = (1, 1);
        for (index, size) in shape.iter_borrowed().enumerate() {
            let size: usize = size.extract()?;
            if index < outer_dims {
                rows *= size;
            } else {
                columns *= size;
            }
        }
        Ok((rows, columns))
    }

    pub fn dimensions(&self) -> PyResult<Vec<Dimension>> {
        let sizes: Vec<usize> = self.shape()?.extract()?;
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

    /// Uninitialised bytes on this tensor's device, from PyTorch's allocator.
    pub fn new_bytes(&self, len: usize) -> PyResult<Self> {
        static UINT8: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = self.py();
        let uint8 = UINT8.import(py, "torch", "uint8")?;
        let keywords = [(intern!(py, "dtype"), uint8)].into_py_dict(py)?;
        let new_empty = intern!(py, "new_empty");
        let bytes = self.0.call_method(new_empty, (len,), Some(&keywords));
        bytes.map(Self)
    }

    fn shape(&self) -> PyResult<Bound<'py, PyTuple>> {
        Ok(self.0.getattr(intern!(self.py(), "shape"))?.cast_into()?)
    }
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
