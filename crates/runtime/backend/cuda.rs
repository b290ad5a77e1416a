//! A real GPU, in its primary context.

use super::{driver::*, module::Loaded};
use crate::{Architecture, DeviceInfo, Error, Parameters, Result, device::MAX_CLUSTER};
use cust::{
    context::Context,
    device::{Device, DeviceAttribute},
    stream::{Stream, StreamFlags},
    sys::{CUcontext, CUfunction, CUstream},
};
use rowfuse_device::{Grid, Kernel, Module, tma::Mapped};
use std::{
    collections::BTreeMap,
    ptr,
    sync::{PoisonError, RwLock},
};

/// The first driver that reads our PTX version, as `1000 * major + 10 * minor`.
const OLDEST_DRIVER: u32 = 12010;

/// The driver tells how many clusters fit only for some function. This one is never launched.
const EMPTY_PTX: &str = ".version 8.1 .target sm_90 .address_size 64 .entry empty() { ret; }";

pub struct Gpu {
    /// By the address of each `Module`, with its name. One is loaded at its first launch.
    loaded: RwLock<BTreeMap<usize, (&'static str, Loaded)>>,
    architecture: Architecture,
    is_ada: bool,
    has_wgmma: bool,
    shared_per_block: u32,
    context: Context,
}

/// Puts back the context that was current, so that a call leaves no trace on the caller's thread.
pub struct Entered(Option<CUcontext>);

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            // SAFETY: it was current a moment ago, or is null.
            unsafe { cuCtxSetCurrent(previous) };
        }
    }
}

/// Lets this thread load code while a stream is being captured.
struct RelaxedCapture(u32);

impl RelaxedCapture {
    fn new() -> Self {
        let mut mode = CAPTURE_RELAXED;
        cuThreadExchangeStreamCaptureMode(&mut mode);
        Self(mode)
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        cuThreadExchangeStreamCaptureMode(&mut self.0);
    }
}

impl Gpu {
    pub fn open(ordinal: u32, architecture: Option<Architecture>) -> Result<(Self, DeviceInfo)> {
        let (device, driver_version) = find(ordinal)?;
        let mut info = query(device, driver_version, architecture)?;

        let _previous = Entered(Some(current_context()?));
        let _relaxed = RelaxedCapture::new();
        let gpu = Self {
            loaded: RwLock::default(),
            architecture: info.architecture,
            is_ada: info.compute_capability == (8, 9),
            has_wgmma: info.has_wgmma(),
            shared_per_block: info.shared_per_block(),
            context: check_cust(Context::new(device), "open the primary context")?,
        };
        if info.architecture == Architecture::Sm90 {
            let empty = gpu.load("empty", EMPTY_PTX)?;
            for size in 2..=MAX_CLUSTER {
                info.resident_clusters[size as usize] = gpu.resident_clusters(&empty, size);
            }
        }
        Ok((gpu, info))
    }

    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let (previous, ours) = (current_context()?, self.context.as_raw());
        if previous == ours {
            return Ok(Entered(None));
        }
        // SAFETY: `self` keeps the context alive.
        check(unsafe { cuCtxSetCurrent(ours) }, "enter the context")?;
        Ok(Entered(Some(previous)))
    }

    pub fn new_stream(&self) -> Result<Option<Stream>> {
        let _context = self.enter()?;
        check_cust(
            Stream::new(StreamFlags::NON_BLOCKING, None),
            "make a stream",
        )
        .map(Some)
    }

    pub fn free_bytes(&self) -> Result<usize> {
        let _context = self.enter()?;
        let (mut free, mut total) = (0, 0);
        check(cuMemGetInfo_v2(&mut free, &mut total), "count free memory")?;
        Ok(free)
    }

    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let _context = self.enter()?;
        let mut address = 0;
        match cuMemAlloc_v2(&mut address, bytes) {
            OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes }),
            status => check(status, "allocate memory").map(|()| address),
        }
    }

    /// The driver first waits for the kernels that are running.
    pub unsafe fn free(&self, address: u64) {
        let _context = self.enter();
        // SAFETY: the caller owns the allocation.
        unsafe { cuMemFree_v2(address) };
    }

    pub unsafe fn write(&self, stream: CUstream, address: u64, bytes: &[u8]) -> Result<()> {
        let _context = self.enter()?;
        // SAFETY: the caller vouches for the device's side, and the wait outlasts the copy.
        unsafe {
            let status = cuMemcpyHtoDAsync_v2(address, bytes.as_ptr(), bytes.len(), stream);
            check(status, "copy to the device")?;
            self.synchronize(stream)
        }
    }

    pub unsafe fn read(&self, stream: CUstream, address: u64, bytes: &mut [u8]) -> Result<()> {
        let _context = self.enter()?;
        // SAFETY: the caller vouches for the device's side, and the wait outlasts the copy.
        unsafe {
            let status = cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), address, bytes.len(), stream);
            check(status, "copy from the device")?;
            self.synchronize(stream)
        }
    }

    pub unsafe fn fill(&self, stream: CUstream, address: u64, len: usize, byte: u8) -> Result<()> {
        let _context = self.enter()?;
        // SAFETY: the caller vouches for the memory and the stream.
        check(
            unsafe { cuMemsetD8Async(address, byte, len, stream) },
            "fill memory",
        )
    }

    pub unsafe fn synchronize(&self, stream: CUstream) -> Result<()> {
        let _context = self.enter()?;
        // SAFETY: the caller vouches for the stream.
        check(unsafe { cuStreamSynchronize(stream) }, "finish the stream")
    }

    pub unsafe fn launch<P: Parameters>(
        &self,
        stream: CUstream,
        kernel: &'static Kernel<P>,
        grid: &Grid,
        parameters: &P,
        maps: &[Mapped],
    ) -> Result<()> {
        let _context = self.enter()?;
        let (function, mut encoded) = (self.function(kernel.module())?, None);
        // The driver reads this last parameter only for a kernel that has it.
        let last = match maps {
            [] => &EncodedMaps::NONE,
            _ => encoded.insert(EncodedMaps::NONE).fill(maps)?,
        };
        let addresses = parameters.addresses(ptr::from_ref(last).cast());
        let status = with_config(grid, stream, |config| {
            // SAFETY: the kernel takes these parameters, whose contents the caller vouches for.
            unsafe { cuLaunchKernelEx(config, function, addresses.as_ref().as_ptr(), ptr::null()) }
        });
        check(status, "launch a kernel")
    }

    pub fn preload(&self, module: &'static Module) -> Result<()> {
        let _context = self.enter()?;
        self.function(module).map(drop)
    }

    pub fn loaded_kernels(&self) -> Vec<&'static str> {
        let loaded = self.loaded.read().unwrap_or_else(PoisonError::into_inner);
        loaded.values().map(|(name, _)| *name).collect()
    }

    #[inline]
    fn function(&self, module: &'static Module) -> Result<CUfunction> {
        let key = ptr::from_ref(module).addr();
        let known = self.loaded.read().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, loaded)) = known.get(&key) {
            return Ok(loaded.function);
        }
        drop(known);
        let _relaxed = RelaxedCapture::new();
        let loaded = self.load(module.name, &self.architecture.ptx_of(module))?;
        let mut known = self.loaded.write().unwrap_or_else(PoisonError::into_inner);
        // If another thread won the race, its copy serves as well.
        Ok(known.entry(key).or_insert((module.name, loaded)).1.function)
    }

    #[cold]
    fn load(&self, name: &str, ptx: &str) -> Result<Loaded> {
        if ptx.is_empty() {
            let reason = format!(
                "{name} has no PTX for {}: build with ROWFUSE_PTX=all. A crate of kernels must also \
                 call `rowfuse_builder::build` in its build script, and a kernel with instructions of sm_90 \
                 has none for sm_80",
                self.architecture
            );
            return Err(Error::invalid("kernel", reason));
        }
        if !self.has_wgmma && ptx.contains(".target sm_90a") {
            return Err(Error::invalid(
                "kernel",
                format!("{name} runs only on Hopper"),
            ));
        }
        let loaded = match self.is_ada {
            true => Loaded::new(name, &for_ada(ptx))?,
            false => Loaded::new(name, ptx)?,
        };
        let arrays = loaded.get(FUNCTION_ARRAY_BYTES)?;
        loaded.set(FUNCTION_MAX_SHARED_BYTES, self.shared_per_block - arrays)?;
        if self.architecture == Architecture::Sm90 {
            loaded.set(FUNCTION_ALLOW_LARGE_CLUSTERS, 1)?;
        }
        Ok(loaded)
    }

    /// How many clusters of `size` run at once, each block with a multiprocessor to itself. A
    /// cluster cannot span the GPU's groups of multiprocessors, so only the driver can tell.
    fn resident_clusters(&self, kernel: &Loaded, size: u32) -> u32 {
        let grid = Grid::new(size, 32)
            .with_cluster(size)
            .with_shared_bytes(self.shared_per_block);
        let mut clusters = 0;
        let status = with_config(&grid, ptr::null_mut(), |config| {
            // SAFETY: `kernel` keeps the function alive.
            unsafe { cuOccupancyMaxActiveClusters(&mut clusters, kernel.function, config) }
        });
        // The driver refuses a size that this GPU does not have.
        if status == 0 { clusters } else { 0 }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _context = self.enter();
        let loaded = self.loaded.get_mut();
        loaded.unwrap_or_else(PoisonError::into_inner).clear();
    }
}

/// Turns on the instructions that sm_89 adds, which the sm_80 build holds as comments.
fn for_ada(ptx: &str) -> String {
    ptx.replace(".target sm_80", ".target sm_89")
        .replace("// sm_89: ", "")
}

#[inline]
fn current_context() -> Result<CUcontext> {
    let mut context = ptr::null_mut();
    check(cuCtxGetCurrent(&mut context), "name the current context")?;
    Ok(context)
}

fn with_config(
    grid: &Grid,
    stream: CUstream,
    call: impl FnOnce(&LaunchConfig) -> Status,
) -> Status {
    let attributes = [
        LaunchAttribute::new(LAUNCH_CLUSTER_SIZE, [grid.cluster, 1, 1]),
        LaunchAttribute::new(LAUNCH_DEPENDENT, [1, 0, 0]),
    ];
    let used = &attributes[usize::from(grid.cluster == 1)..1 + usize::from(grid.dependent)];
    call(&LaunchConfig {
        grid: [grid.blocks.x, grid.blocks.y, grid.blocks.z],
        block: [grid.threads.x, grid.threads.y, grid.threads.z],
        shared_bytes: grid.shared_bytes,
        stream,
        attributes: used.as_ptr(),
        attribute_count: used.len() as u32,
    })
}

fn find(ordinal: u32) -> Result<(Device, u32)> {
    let absent = |reason: String| Err(Error::NoDevice { reason });
    match cuInit(0) {
        0 => {}
        STUB_LIBRARY => return absent("the NVIDIA driver (libcuda.so.1) is not installed".into()),
        status => return absent(describe(status)),
    }
    let version = check_cust(cust::CudaApiVersion::get(), "give its version")?;
    let count = check_cust(Device::num_devices(), "count the devices")?;
    if ordinal >= count {
        return absent(format!(
            "there is no device {ordinal}: the driver sees {count}"
        ));
    }
    let device = check_cust(Device::get_device(ordinal), "open the device")?;
    Ok((
        device,
        (1000 * version.major() + 10 * version.minor()) as u32,
    ))
}

fn query(device: Device, driver: u32, wanted: Option<Architecture>) -> Result<DeviceInfo> {
    use DeviceAttribute::*;
    let get = |attribute| {
        check_cust(device.get_attribute(attribute), "describe the device").map(|value| value as u32)
    };
    let compute_capability = (get(ComputeCapabilityMajor)?, get(ComputeCapabilityMinor)?);
    let multiprocessors = get(MultiprocessorCount)?;
    let shared_per_multiprocessor = get(MaxSharedMemoryPerMultiprocessor)?;
    Ok(DeviceInfo {
        name: check_cust(device.name(), "name the device")?,
        architecture: choose_architecture(driver, compute_capability, wanted)?,
        compute_capability,
        driver_version: Some((driver / 1000, driver % 1000 / 10)),
        multiprocessors,
        memory_bytes: check_cust(device.total_memory(), "describe the device")?,
        l2_bytes: get(L2CacheSize)? as usize,
        // Kilohertz and bits, on both edges of the clock.
        memory_bandwidth: [MemoryClockRate, GlobalMemoryBusWidth]
            .map(|fact| u64::from(get(fact).unwrap_or(0)))
            .into_iter()
            .fold(2 * 1000 / 8, u64::saturating_mul),
        shared_per_multiprocessor,
        resident_clusters: std::array::from_fn(|size| u32::from(size == 1) * multiprocessors),
    })
}

fn choose_architecture(
    driver: u32,
    (major, minor): (u32, u32),
    wanted: Option<Architecture>,
) -> Result<Architecture> {
    let reason = match (major, wanted) {
        _ if driver < OLDEST_DRIVER => format!(
            "the driver is too old: it supports CUDA {}.{}, and 12.1 is needed (driver 530 or later)",
            driver / 1000,
            driver % 1000 / 10
        ),
        (..8, _) => format!("the GPU is too old: it is sm_{major}{minor}, and sm_80 is needed"),
        (8, Some(Architecture::Sm90)) => format!("an sm_8{minor} GPU cannot run the sm_90 kernels"),
        (8, _) => return Ok(Architecture::Sm80),
        _ => return Ok(wanted.unwrap_or(Architecture::Sm90)),
    };
    Err(Error::NoDevice { reason })
}

#[cfg(test)]
mod tests {
    use super::{Architecture::*, choose_architecture};

    #[test]
    fn each_gpu_gets_the_newest_kernels_that_it_can_run() {
        assert_eq!(choose_architecture(12010, (8, 9), None), Ok(Sm80));
        assert_eq!(choose_architecture(13000, (9, 0), None), Ok(Sm90));
        assert_eq!(choose_architecture(13000, (12, 0), None), Ok(Sm90));
        assert_eq!(choose_architecture(13000, (9, 0), Some(Sm80)), Ok(Sm80));
    }

    #[test]
    fn what_is_too_old_is_named() {
        let message = |driver, gpu, wanted| {
            let error = choose_architecture(driver, gpu, wanted).unwrap_err();
            error.to_string()
        };
        assert!(message(11080, (9, 0), None).contains("driver is too old: it supports CUDA 11.8"));
        assert!(message(13000, (7, 5), None).contains("GPU is too old: it is sm_75"));
        assert!(message(13000, (8, 6), Some(Sm90)).contains("sm_86 GPU cannot run"));
    }
}
