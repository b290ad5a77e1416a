//! The addresses of candle's storage, and its stream.

use candle_core::{
    CpuStorage, DType, Device, Result, Shape, Storage, backend::BackendDevice, bail,
    cpu_backend::CpuDevice,
};
use std::{ffi::c_void, ptr};

#[cfg(feature = "cuda")]
use candle_core::cuda::{
    CudaStorageSlice,
    cudarc::driver::{DevicePtr, DevicePtrMut, SyncOnDrop},
};

/// Memory that the stream is about to use. Where cudarc tracks events, making one has the stream wait
/// for the memory's other users, and dropping it has them wait for what has been queued since.
pub struct Usage<'a> {
    pub address: u64,
    #[cfg(feature = "cuda")]
    _guard: Option<SyncOnDrop<'a>>,
    #[cfg(not(feature = "cuda"))]
    _guard: Option<&'a ()>,
}

impl Usage<'_> {
    fn on_host(address: usize) -> Self {
        let (address, _guard) = (address as u64, None);
        Self { address, _guard }
    }
}

#[cfg(feature = "cuda")]
impl<'a> Usage<'a> {
    fn on_gpu((address, guard): (u64, SyncOnDrop<'a>)) -> Self {
        let _guard = Some(guard);
        Self { address, _guard }
    }
}

/// Evaluates `$body` on the elements, whichever type of the kernels' they have.
macro_rules! with_elements {
    ($kind:ident, $storage:expr, $elements:ident => $body:expr) => {
        match $storage {
            $kind::F32($elements) => $body,
            $kind::F16($elements) => $body,
            $kind::BF16($elements) => $body,
            $kind::U8($elements) => $body,
            $kind::U32($elements) => $body,
            $kind::I32($elements) => $body,
            $kind::I64($elements) => $body,
            _ => bail!("the kernels do not take this dtype"),
        }
    };
}

/// The same elements' type in rowfuse. A u32 is read as an i32, which is negative only past any class.
pub fn element_type(dtype: DType) -> Result<rowfuse::DType> {
    Ok(match dtype {
        DType::F32 => rowfuse::DType::F32,
        DType::F16 => rowfuse::DType::F16,
        DType::BF16 => rowfuse::DType::Bf16,
        DType::U8 => rowfuse::DType::U8,
        DType::U32 | DType::I32 => rowfuse::DType::I32,
        DType::I64 => rowfuse::DType::I64,
        _ => bail!("the kernels do not take {dtype:?}"),
    })
}

/// Memory for a kernel to fill. On a GPU it is not cleared.
pub fn allocate(device: &Device, shape: &Shape, dtype: DType) -> Result<Storage> {
    Ok(match device {
        Device::Cpu => Storage::Cpu(CpuDevice.zeros_impl(shape, dtype)?),
        // SAFETY: any bits are a valid element, and a kernel writes them before they are read.
        Device::Cuda(gpu) => Storage::Cuda(unsafe { gpu.alloc_uninit(shape, dtype)? }),
        Device::Metal(_) => bail!("the kernels do not run on Metal"),
    })
}

/// The stream of a candle device, which the simulator does without.
pub struct Queue {
    #[cfg(feature = "cuda")]
    stream: Option<std::sync::Arc<candle_core::cuda::cudarc::driver::CudaStream>>,
}

impl Queue {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn of(device: &Device) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            stream: match device {
                Device::Cuda(gpu) => Some(gpu.cuda_stream()),
                _ => None,
            },
        }
    }

    /// The `CUstream`, which is in the primary context and lives as long as this value.
    pub fn handle(&self) -> *mut c_void {
        #[cfg(feature = "cuda")]
        if let Some(stream) = &self.stream {
            return stream.cu_stream().cast();
        }
        ptr::null_mut()
    }

    pub fn read<'a>(&'a self, storage: &'a Storage) -> Result<Usage<'a>> {
        match storage {
            Storage::Cpu(storage) => Ok(Usage::on_host(
                with_elements!(CpuStorage, storage, it => it.as_ptr().expose_provenance()),
            )),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) if let Some(stream) = &self.stream => Ok(Usage::on_gpu(
                with_elements!(CudaStorageSlice, &storage.slice, it => it.device_ptr(stream)),
            )),
            _ => bail!("the kernels cannot reach this device"),
        }
    }

    pub fn write<'a>(&'a self, storage: &'a mut Storage) -> Result<Usage<'a>> {
        match storage {
            Storage::Cpu(storage) => Ok(Usage::on_host(
                with_elements!(CpuStorage, storage, it => it.as_mut_ptr().expose_provenance()),
            )),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) if let Some(stream) = &self.stream => Ok(Usage::on_gpu(
                with_elements!(CudaStorageSlice, &mut storage.slice, it => it.device_ptr_mut(stream)),
            )),
            _ => bail!("the kernels cannot reach this device"),
        }
    }
}
