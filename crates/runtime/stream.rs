//! A queue of work on a device.

use crate::{
    Arguments, Device, Error, Parameters, Result, TensorMaps, arguments::Binding, backend::dispatch,
};
use cust::sys::CUstream;
use rowfuse_device::{Grid, Kernel, tma::Mapped};
use std::{cell::RefCell, ffi::c_void, ptr};

/// A CUDA stream: its work runs in order, and calls return before it has run.
#[derive(Debug)]
pub struct Stream {
    handle: CUstream,
    /// Absent for a borrowed stream, and on the simulator.
    _owner: Option<cust::stream::Stream>,
    device: Device,
    only_loads: bool,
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
            only_loads: false,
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
            only_loads: false,
        }
    }

    /// A stream whose launches [preload](Device::preload) their kernels, and run nothing.
    pub fn preloading(device: &Device) -> Self {
        Self {
            only_loads: true,
            // SAFETY: the default stream always exists.
            ..unsafe { Self::from_raw(device, ptr::null_mut()) }
        }
    }

    /// The `CUstream`, to queue other work on.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.cast()
    }

    /// The device that runs this stream.
    #[inline]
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

    /// Queues a kernel. The compiler checks the arguments against its parameters, and it checks its own
    /// accesses, so this is safe. The kernel runs in order with this stream's other work, but not with
    /// another stream's.
    pub fn launch<P: Parameters>(
        &self,
        kernel: &'static Kernel<P>,
        grid: Grid,
        arguments: impl Arguments<P>,
    ) -> Result<()> {
        if let Some(rule) = grid.broken_rule() {
            return Err(Error::invalid("grid", rule));
        }
        let (device, maps) = (&self.device, &RefCell::default());
        let parameters = arguments.bind_all(Binding { device, maps })?;
        // SAFETY: each parameter is a plain value, or a part of a buffer of this device.
        unsafe { self.launch_with_maps(kernel, &grid, &parameters, &maps.borrow()) }
    }

    /// Queues a kernel whose parameters hold addresses.
    ///
    /// # Safety
    /// The parameters describe live memory of this device, and `grid` is the one that they were made for.
    pub unsafe fn launch_unchecked<P: Parameters>(
        &self,
        kernel: &'static Kernel<P>,
        grid: &Grid,
        parameters: &P,
    ) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.queue(kernel, grid, parameters, &[]) }
    }

    /// The same for a kernel that uses TMA.
    ///
    /// # Safety
    /// As above, and every tensor map in the parameters is from `maps`.
    pub unsafe fn launch_with_maps<P: Parameters>(
        &self,
        kernel: &'static Kernel<P>,
        grid: &Grid,
        parameters: &P,
        maps: &TensorMaps,
    ) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.queue(kernel, grid, parameters, maps.as_slice()) }
    }

    #[inline(always)]
    unsafe fn queue<P: Parameters>(
        &self,
        kernel: &'static Kernel<P>,
        grid: &Grid,
        parameters: &P,
        maps: &[Mapped],
    ) -> Result<()> {
        if self.only_loads {
            return self.device.preload(kernel.module());
        }
        // SAFETY: the stream is live, and the caller vouches for the rest.
        dispatch!(self.device.backend(), gpu => unsafe { gpu.launch(self.handle, kernel, grid, parameters, maps) })
    }
}
