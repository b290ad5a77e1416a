//! The driver functions that cust lacks, or whose newer error codes its enum cannot hold.

use crate::{Error, Result};
use cust::sys::{CUcontext, CUevent, CUfunction, CUgraph, CUgraphExec, CUmodule, CUstream};
use rowfuse_device::tma::{MAX_MAPS, Mapped, ROW_BYTES};
use std::ffi::{CStr, c_char, c_void};

pub type Status = u32;

pub const OUT_OF_MEMORY: Status = 2;
pub const STUB_LIBRARY: Status = 34;
pub const INVALID_CLUSTER_SIZE: Status = 912;
pub const CAPTURE_THREAD_LOCAL: u32 = 1;
pub const CAPTURE_RELAXED: u32 = 2;
pub const FUNCTION_ARRAY_BYTES: u32 = 1;
pub const FUNCTION_MAX_SHARED_BYTES: u32 = 8;
pub const FUNCTION_ALLOW_LARGE_CLUSTERS: u32 = 14;
pub const JIT_ERROR_LOG: u32 = 5;
pub const JIT_ERROR_LOG_BYTES: u32 = 6;
pub const LAUNCH_CLUSTER_SIZE: u32 = 4;
pub const LAUNCH_DEPENDENT: u32 = 6;

/// `CUlaunchAttribute`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

impl LaunchAttribute {
    pub fn new(id: u32, words: [u32; 3]) -> Self {
        let mut value = [0; 16];
        value[..3].copy_from_slice(&words);
        Self {
            id,
            padding: 0,
            value,
        }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: CUstream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// An array of `CUtensorMap`, as the builder declares it.
#[repr(C, align(64))]
pub struct EncodedMaps([[u64; 16]; MAX_MAPS]);

impl EncodedMaps {
    pub const NONE: Self = Self([[0; _]; _]);

    pub fn fill(&mut self, maps: &[Mapped]) -> Result<&Self> {
        const UINT16: u32 = 1;
        const SWIZZLE_128B: u32 = 3;
        // With 256 bytes, a product has a tenth more traffic in L2, which costs power.
        const L2_PROMOTION_128B: u32 = 2;
        for (encoded, map) in self.0.iter_mut().zip(maps) {
            // SAFETY: the map is aligned, and the arrays have the lengths for a rank of 3. The zeros
            // ask for no interleaving, and for zeros beyond the edges.
            let status = unsafe {
                cuTensorMapEncodeTiled(
                    encoded,
                    UINT16,
                    3,
                    map.address,
                    &[map.columns.into(), map.rows.into(), map.slabs.into()],
                    &[map.stride_bytes, map.slab_bytes],
                    &[ROW_BYTES / 2, map.box_rows, 1],
                    &[1; 3],
                    0,
                    SWIZZLE_128B,
                    L2_PROMOTION_128B,
                    0,
                )
            };
            check(status, "make a tensor map")?;
        }
        Ok(self)
    }
}

unsafe extern "C" {
    pub safe fn cuInit(flags: u32) -> Status;
    safe fn cuGetErrorString(status: Status, message: &mut *const c_char) -> Status;
    pub safe fn cuCtxGetCurrent(context: &mut CUcontext) -> Status;
    pub fn cuCtxSetCurrent(context: CUcontext) -> Status;
    pub safe fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status;

    pub safe fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> Status;
    pub safe fn cuMemAlloc_v2(address: &mut u64, bytes: usize) -> Status;
    pub fn cuMemFree_v2(address: u64) -> Status;
    pub fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, on: CUstream) -> Status;
    pub fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, on: CUstream) -> Status;
    pub fn cuMemsetD8Async(to: u64, byte: u8, bytes: usize, on: CUstream) -> Status;

    pub fn cuModuleLoadDataEx(
        module: &mut CUmodule,
        image: *const c_char,
        option_count: u32,
        options: *const u32,
        values: *mut *mut c_void,
    ) -> Status;
    pub fn cuModuleGetFunction(
        function: &mut CUfunction,
        module: CUmodule,
        name: *const c_char,
    ) -> Status;
    pub fn cuModuleUnload(module: CUmodule) -> Status;
    pub fn cuFuncGetAttribute(value: &mut u32, attribute: u32, function: CUfunction) -> Status;
    pub fn cuFuncSetAttribute(function: CUfunction, attribute: u32, value: u32) -> Status;
    pub fn cuOccupancyMaxActiveClusters(
        clusters: &mut u32,
        function: CUfunction,
        config: &LaunchConfig,
    ) -> Status;
    fn cuTensorMapEncodeTiled(
        map: &mut [u64; 16],
        element: u32,
        rank: u32,
        address: u64,
        sizes: &[u64; 3],
        stride_bytes: &[u64; 2],
        box_sizes: &[u32; 3],
        element_strides: &[u32; 3],
        interleave: u32,
        swizzle: u32,
        l2_promotion: u32,
        fill: u32,
    ) -> Status;
    pub fn cuLaunchKernelEx(
        config: &LaunchConfig,
        function: CUfunction,
        parameters: *const *const c_void,
        extra: *const c_void,
    ) -> Status;

    pub fn cuStreamSynchronize(stream: CUstream) -> Status;
    pub fn cuStreamIsCapturing(stream: CUstream, capturing: &mut u32) -> Status;
    pub fn cuStreamBeginCapture_v2(stream: CUstream, mode: u32) -> Status;
    pub fn cuStreamEndCapture(stream: CUstream, graph: &mut CUgraph) -> Status;
    pub fn cuGraphInstantiateWithFlags(ready: &mut CUgraphExec, of: CUgraph, flags: u64) -> Status;
    pub fn cuGraphLaunch(graph: CUgraphExec, stream: CUstream) -> Status;
    pub fn cuGraphDestroy(graph: CUgraph) -> Status;
    pub fn cuGraphExecDestroy(graph: CUgraphExec) -> Status;

    pub safe fn cuEventCreate(event: &mut CUevent, flags: u32) -> Status;
    pub fn cuEventRecord(event: CUevent, stream: CUstream) -> Status;
    pub fn cuEventSynchronize(event: CUevent) -> Status;
    pub fn cuEventElapsedTime(milliseconds: &mut f32, start: CUevent, end: CUevent) -> Status;
    pub fn cuEventDestroy_v2(event: CUevent) -> Status;
}

/// `action` completes "the CUDA driver could not ...".
#[inline]
pub fn check(status: Status, action: &'static str) -> Result<()> {
    match status {
        0 => Ok(()),
        code => Err(Error::Driver {
            action,
            code,
            message: describe(code),
        }),
    }
}

/// The same for a call through cust.
pub fn check_cust<T>(result: cust::error::CudaResult<T>, action: &'static str) -> Result<T> {
    result.map_err(|error| {
        let code = error as Status;
        Error::Driver {
            action,
            code,
            message: describe(code),
        }
    })
}

pub fn describe(status: Status) -> String {
    let mut message = std::ptr::null();
    if cuGetErrorString(status, &mut message) != 0 || message.is_null() {
        return "unknown error".into();
    }
    // SAFETY: the driver returns a static string that ends in a NUL.
    let message = unsafe { CStr::from_ptr(message) };
    message.to_string_lossy().into_owned()
}
