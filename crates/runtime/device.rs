//! A GPU, or the simulator in its place.

#[cfg(feature = "sim")]
use crate::backend::sim::{SimulatedGpu, small_gpu};
use crate::{
    Error, Result,
    archive::Packed,
    backend::{Backend, cuda::Gpu, dispatch},
};
use rowfuse_device::{Module, TARGETS};
#[cfg(feature = "sim")]
use rowfuse_simulator::Simulator;
use std::{
    fmt,
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

/// The most blocks in a cluster on any GPU.
pub(crate) const MAX_CLUSTER: u32 = 16;

/// A build of the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Architecture {
    /// For Ampere and Ada. It has no clusters and no dependent launch, and runs on later GPUs too.
    Sm80,
    /// For Hopper and later.
    Sm90,
}

impl Architecture {
    /// The one that `ROWFUSE_ARCH` names, if it is set.
    pub fn from_environment() -> Result<Option<Self>> {
        const NAME: &str = "ROWFUSE_ARCH";
        let Some(text) = std::env::var(NAME).ok().filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let unknown = |_| Error::invalid(NAME, format!("{text:?} is neither sm_80 nor sm_90"));
        text.parse().map(Some).map_err(unknown)
    }

    /// A kernel's PTX in this build. It is empty if the program has none.
    pub fn ptx_of(self, module: &Module) -> String {
        Packed::find(module, TARGETS[self as usize]).map_or_else(String::new, Packed::unpack)
    }

    /// The length of that text, which is known without unpacking it.
    pub fn ptx_bytes_of(self, module: &Module) -> usize {
        Packed::find(module, TARGETS[self as usize]).map_or(0, |packed| packed.length)
    }

    /// A kernel's limit of registers in this build, if it has one.
    pub fn registers_of(self, module: &Module) -> Option<u32> {
        module.registers.map(|limits| limits[self as usize])
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(TARGETS[*self as usize])
    }
}

impl FromStr for Architecture {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "sm_80" | "sm80" | "80" => Ok(Self::Sm80),
            "sm_90" | "sm90" | "90" => Ok(Self::Sm90),
            _ => Err(Error::invalid(
                "architecture",
                format!("{text:?} is neither sm_80 nor sm_90"),
            )),
        }
    }
}

/// What a device is. Plans are a function of this and of the operands.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// The build of the kernels in use.
    pub architecture: Architecture,
    /// The GPU's own version, major and minor.
    pub compute_capability: (u32, u32),
    /// The CUDA version of the driver, major and minor. The simulator has none.
    pub driver_version: Option<(u32, u32)>,
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
    /// The size of device memory.
    pub memory_bytes: usize,
    /// The size of the L2 cache.
    pub l2_bytes: usize,
    /// The bytes a second that device memory moves in theory, or 0 if the driver does not tell.
    pub memory_bandwidth: u64,

    /// The bytes of shared memory that the blocks on a multiprocessor divide.
    pub shared_per_multiprocessor: u32,
    /// By cluster size: how many run at once, with one block on each multiprocessor.
    pub resident_clusters: [u32; MAX_CLUSTER as usize + 1],
}

impl DeviceInfo {
    /// The shared memory that the driver keeps for itself in every block.
    pub const SHARED_RESERVED_PER_BLOCK: u32 = 1024;

    /// Whether it runs kernels for sm_90a, which only Hopper does.
    #[inline]
    pub fn has_wgmma(&self) -> bool {
        self.architecture == Architecture::Sm90 && self.compute_capability == (9, 0)
    }

    /// The most shared memory that a launch may ask for.
    pub fn shared_per_block(&self) -> u32 {
        self.shared_per_multiprocessor - Self::SHARED_RESERVED_PER_BLOCK
    }
}

/// A handle to a device, cheap to clone and usable from any thread.
///
/// Each kernel is compiled by the driver at its first launch, and stays loaded until the last
/// handle is dropped, so open a device once.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

struct Opened {
    backend: Backend,
    info: DeviceInfo,
    id: u64,
}

impl Device {
    /// Opens a GPU in its primary context, which the CUDA runtime and PyTorch use too.
    ///
    /// It runs the newest kernels that it can, or the build that `ROWFUSE_ARCH` names.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        Self::open(ordinal, Architecture::from_environment()?)
    }

    /// Opens a GPU with a given build of the kernels.
    pub fn cuda_with(ordinal: u32, architecture: Architecture) -> Result<Self> {
        Self::open(ordinal, Some(architecture))
    }

    fn open(ordinal: u32, architecture: Option<Architecture>) -> Result<Self> {
        let (gpu, info) = Gpu::open(ordinal, architecture)?;
        Ok(Self::new(Backend::Cuda(gpu), info))
    }

    fn new(backend: Backend, info: DeviceInfo) -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let id = OPENED.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Opened { backend, info, id }))
    }

    /// What this device is.
    #[inline]
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Whether the kernels run on the CPU.
    pub fn is_simulator(&self) -> bool {
        !matches!(self.backend(), Backend::Cuda(_))
    }

    /// The device memory that is free now.
    pub fn free_bytes(&self) -> Result<usize> {
        dispatch!(self.backend(), gpu => gpu.free_bytes())
    }

    /// Has the driver compile a kernel now. Its first launch would otherwise, which takes time and
    /// may wait for the device.
    pub fn preload(&self, module: &'static Module) -> Result<()> {
        dispatch!(self.backend(), gpu => gpu.preload(module))
    }

    /// The names of the kernels that have been launched or preloaded.
    pub fn loaded_kernels(&self) -> Vec<&'static str> {
        dispatch!(self.backend(), gpu => gpu.loaded_kernels())
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.0.backend
    }

    /// A number that no other device of this process has had.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }
}

#[cfg(feature = "sim")]
impl Device {
    /// A small GPU simulated on the CPU. A kernel's fault becomes an [`Error::Simulator`].
    /// `seed` fixes the order in which its threads take turns.
    pub fn simulator(architecture: Architecture, seed: u64) -> Self {
        Self::simulator_of(small_gpu(architecture), seed)
    }

    /// A simulator whose raw operands are addresses in this process, such as those of CPU tensors.
    /// It cannot check their bounds.
    ///
    /// # Safety
    /// Every raw operation on this device is given memory that is valid for it.
    pub unsafe fn simulator_on_host_memory(architecture: Architecture, seed: u64) -> Self {
        // SAFETY: the caller vouches for the addresses.
        let simulator = unsafe { Simulator::on_host_memory(seed) };
        Self::simulate(simulator, small_gpu(architecture), false)
    }

    /// A simulator with the limits of another GPU. Start from a simulator's [`info`](Self::info).
    pub fn simulator_of(info: DeviceInfo, seed: u64) -> Self {
        Self::simulate(Simulator::new(seed), info, false)
    }

    /// The same, but it only notes its launches, for [`take_launches`](Self::take_launches).
    pub fn dry_run(info: DeviceInfo) -> Self {
        Self::simulate(Simulator::new(0), info, true)
    }

    /// The kernels and grids of a dry run, since the last call.
    pub fn take_launches(&self) -> Vec<(&'static str, crate::Grid)> {
        match self.backend() {
            Backend::Sim(gpu) => gpu.take_launches(),
            Backend::Cuda(_) => Vec::new(),
        }
    }

    fn simulate(simulator: Simulator, info: DeviceInfo, is_dry: bool) -> Self {
        let gpu = SimulatedGpu::new(simulator, info.clone(), is_dry);
        Self::new(Backend::Sim(Box::new(gpu)), info)
    }
}

/// Handles are equal if one is a clone of the other.
impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} ({})",
            self.info().name,
            self.info().architecture
        )
    }
}
