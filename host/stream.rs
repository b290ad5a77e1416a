//! A queue of work on a device.

use crate::{DType, Device, Error, Result, backend::dispatch};
use cust::sys::CUstream;
use gpu_kernels::{
    element::Precision,
    entry::{Grid, Kernel},
};
use std::{ffi::c_void, ptr};

/// A CUDA stream: its work runs in order, and calls return before it has run.
#[derive(Debug)]
pub struct Stream {
    handle: CUstream,
    /// Absent for a borrowed stream, and on the simulator.
    _owner: Option<cust::stream::Stream>,
    device: Device,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// A new stream that does not wait for the default one.
    pub fn new(device: &Device) -> Result<Self> {
        let owner = dispatch!(device.backend(), gpu => gpu.new_stream())?;
        Ok(Self {
            handle: owner
                .as_ref()
                .map_or(ptr::null_mut(), |owner| owner.as_inner()),
            _owner: owner,
            device: device.clone(),
        })
    }

    /// Borrows a `CUstream` or `cudaStream_t`. Null is the default stream.
    ///
    /// # Safety
    /// The stream belongs to the device's primary context, and outlives the returned value.
    pub unsafe fn from_raw(device: &Device, handle: *mut c_void) -> Self {
        Self {
            handle: handle.cast(),
            _owner: None,
            device: device.clone(),
        }
    }

    /// The `CUstream`, to queue other work on.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.cast()
    }

    /// The device that runs this stream.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits until all the work that is queued has run.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        dispatch!(self.device.backend(), gpu => unsafe { gpu.synchronize(self.handle) })
    }

    pub(crate) fn handle(&self) -> CUstream {
        self.handle
    }

    /// Queues the most specialised entry of `kernel` that takes these arguments.
    ///
    /// # Safety
    /// The arguments describe live memory, and `grid` is one that the body can work with.
    pub(crate) unsafe fn launch<Args>(
        &self,
        kernel: &Kernel<Args>,
        dtype: DType,
        grid: &Grid,
        args: &Args,
    ) -> Result<()> {
        let precision = match dtype {
            DType::F32 => Some(Precision::F32),
            DType::F16 => Some(Precision::F16),
            DType::Bf16 => Some(Precision::Bf16),
            _ => None,
        };
        let entry = precision.and_then(|precision| (kernel.select)(precision, args));
        let entry =
            entry.ok_or_else(|| Error::invalid("dtype", format!("no kernel for {dtype}")))?;
        // SAFETY: the stream is live, and the caller vouches for the rest.
        dispatch!(self.device.backend(), gpu => unsafe { gpu.launch(self.handle, entry, grid, args) })
    }
}
