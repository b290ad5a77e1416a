//! Reads a tensor's address, type and strides through DLPack's C exchange interface.
//!
//! That is one C call, where Python's attributes would take six. The structs are those of
//! `dlpack.h`, whose layout is fixed within a major version.

use crate::layout::Dimension;
use pyo3::types::PyCapsule;
use pyo3::{exceptions::PyRuntimeError, ffi::PyObject, prelude::*, sync::PyOnceLock};
use rowfuse::DType;
use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
};

const MAJOR_VERSION: u32 = 1;
/// The address of a tensor with no memory is just its offset. Real ones are seldom this low.
pub const LARGEST_OFFSET: u64 = 1 << 40;

/// Where a tensor's memory is.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Place {
    Cuda(u32),
    Cpu,
    /// On another kind of device, or not one strided block, as with a sparse tensor.
    #[default]
    Elsewhere,
}

/// A tensor's memory.
#[derive(Clone, Default)]
pub struct Memory {
    pub place: Place,
    pub address: u64,
    /// `None` if no kernel takes the type.
    pub dtype: Option<DType>,
    pub dimensions: Vec<Dimension>,
}

impl Memory {
    pub fn of(tensor: &Bound<PyAny>) -> PyResult<Self> {
        let Some(raw) = DLTensor::of(tensor)? else {
            return Ok(Self::default());
        };
        // SAFETY: PyTorch always gives both arrays. They are the tensor's own, and no Python code
        // has run since that could reshape it.
        let dimension = |i| unsafe { (*raw.shape.add(i) as usize, *raw.strides.add(i)) };
        Ok(Self {
            place: raw.place(),
            address: raw.address(),
            dtype: raw.dtype(),
            dimensions: (0..raw.ndim as usize).map(dimension).collect(),
        })
    }
}

/// A quick test, which may say no of one that has.
pub fn surely_has_memory(tensor: &Bound<PyAny>) -> PyResult<bool> {
    Ok(DLTensor::of(tensor)?.is_some_and(|it| it.address() > LARGEST_OFFSET))
}

#[repr(C)]
struct DLTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

impl DLTensor {
    fn of(tensor: &Bound<PyAny>) -> PyResult<Option<Self>> {
        let describe = describer(tensor.py())?;
        let mut raw = MaybeUninit::uninit();
        // SAFETY: this thread holds the GIL, and PyTorch checks the object's type.
        if unsafe { describe(tensor.as_ptr(), raw.as_mut_ptr()) } != 0 {
            // The caller knows the argument's name, and so can raise a better error.
            drop(PyErr::take(tensor.py()));
            return Ok(None);
        }
        // SAFETY: the call succeeded, so it wrote every field.
        Ok(Some(unsafe { raw.assume_init() }))
    }

    fn address(&self) -> u64 {
        self.data.expose_provenance() as u64 + self.byte_offset
    }

    fn place(&self) -> Place {
        const CPU: i32 = 1;
        const CUDA: i32 = 2;
        match self.device_type {
            CPU => Place::Cpu,
            CUDA => Place::Cuda(self.device_id as u32),
            _ => Place::Elsewhere,
        }
    }

    fn dtype(&self) -> Option<DType> {
        const INT: u8 = 0;
        const UINT: u8 = 1;
        const FLOAT: u8 = 2;
        const BFLOAT: u8 = 4;
        const FLOAT8_E4M3FN: u8 = 10;
        const FLOAT8_E5M2: u8 = 12;
        Some(match (self.type_code, self.bits, self.lanes) {
            (BFLOAT, 16, 1) => DType::Bf16,
            (FLOAT, 32, 1) => DType::F32,
            (FLOAT, 16, 1) => DType::F16,
            (INT, 64, 1) => DType::I64,
            (INT, 32, 1) => DType::I32,
            (UINT, 8, 1) => DType::U8,
            (FLOAT8_E4M3FN, 8, 1) => DType::E4M3,
            (FLOAT8_E5M2, 8, 1) => DType::E5M2,
            _ => return None,
        })
    }
}

/// Fills in a view of a tensor and returns 0, or sets a Python exception.
type Describe = unsafe extern "C" fn(*mut PyObject, *mut DLTensor) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct ExchangeApi {
    major_version: u32,
    minor_version: u32,
    /// The table of an earlier version, or null.
    previous: *const Self,
    managed_tensor_functions: [*const c_void; 3],
    dltensor_from_py_object_no_sync: Option<Describe>,
}

fn describer(py: Python<'_>) -> PyResult<Describe> {
    static DESCRIBE: PyOnceLock<Describe> = PyOnceLock::new();
    let find = || {
        let class = py.import("torch")?.getattr("Tensor")?;
        let capsule = class.getattr("__dlpack_c_exchange_api__")?;
        let capsule = capsule.cast_into::<PyCapsule>()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?;
        let mut table: *const ExchangeApi = table.cast().as_ptr();
        // SAFETY: the tables live as long as the process. Every version starts with the same
        // header, and the rest is read only from the version that `ExchangeApi` describes.
        let describe = unsafe {
            while !table.is_null() && (*table).major_version != MAJOR_VERSION {
                table = (*table).previous;
            }
            table
                .as_ref()
                .and_then(|api| api.dltensor_from_py_object_no_sync)
        };
        describe.ok_or_else(|| PyRuntimeError::new_err("PyTorch does not offer DLPack version 1"))
    };
    DESCRIBE.get_or_try_init(py, find).copied()
}
