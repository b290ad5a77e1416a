//! A GPU, or the simulator in its place.

use crate::{
    Error, Result,
    backend::{Backend, cuda::Gpu, dispatch},
};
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

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Sm80 => "sm_80",
            Self::Sm90 => "sm_90",
        })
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

    pub(crate) shared_per_multiprocessor: u32,
    pub(crate) shared_per_block: u32,
    /// By cluster size: how many run at once, with one block on each multiprocessor.
    pub(crate) resident_clusters: [u32; MAX_CLUSTER as usize + 1],
}

impl DeviceInfo {
    /// The shared memory that the driver keeps for itself in every block.
    pub(crate) const SHARED_RESERVED_PER_BLOCK: u32 = 1024;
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
        Self::open(ordinal, architecture_from_environment()?)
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

    pub(crate) fn backend(&self) -> &Backend {
        &self.0.backend
    }

    /// Unlike its address, no device that is opened later has it.
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }
}

#[cfg(feature = "sim")]
impl Device {
    /// A small GPU simulated on the CPU. A kernel's fault becomes an [`Error::Simulator`].
    /// `seed` fixes the order in which its threads take turns.
    pub fn simulator(architecture: Architecture, seed: u64) -> Self {
        Self::simulate(simulator::Simulator::new(seed), architecture)
    }

    /// A simulator whose raw operands are addresses in this process, such as those of CPU tensors.
    /// It cannot check their bounds.
    ///
    /// # Safety
    /// Every raw operation on this device is given memory that is valid for it.
    pub unsafe fn simulator_on_host_memory(architecture: Architecture, seed: u64) -> Self {
        // SAFETY: the caller vouches for the addresses.
        Self::simulate(
            unsafe { simulator::Simulator::on_host_memory(seed) },
            architecture,
        )
    }

    /// A device of this size that only notes its launches.
    #[doc(hidden)]
    pub fn dry_run(architecture: Architecture, shared_bytes: u32, clusters: [u32; 17]) -> Self {
        let simulator = simulator::Simulator::new(0);
        let (mut gpu, mut info) = crate::backend::sim::SimulatedGpu::open(simulator, architecture);
        gpu.log = Some(Default::default());
        (info.multiprocessors, info.resident_clusters) = (clusters[1], clusters);
        (info.shared_per_multiprocessor, info.shared_per_block) =
            (shared_bytes, shared_bytes - 1024);
        Self::new(Backend::Sim(gpu), info)
    }

    /// The launches of a dry run since the last call.
    #[doc(hidden)]
    pub fn take_launches(&self) -> Vec<String> {
        match self.backend() {
            Backend::Sim(crate::backend::sim::SimulatedGpu { log: Some(log), .. }) => {
                std::mem::take(&mut log.lock().unwrap())
            }
            _ => Vec::new(),
        }
    }

    fn simulate(simulator: simulator::Simulator, architecture: Architecture) -> Self {
        let (gpu, info) = crate::backend::sim::SimulatedGpu::open(simulator, architecture);
        Self::new(Backend::Sim(gpu), info)
    }
}

/// Handles are equal if one is a clone of the other.
impl PartialEq for Device {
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

pub(crate) fn architecture_from_environment() -> Result<Option<Architecture>> {
    const NAME: &str = "ROWFUSE_ARCH";
    let Some(text) = std::env::var(NAME).ok().filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let unknown = |_| Error::invalid(NAME, format!("{text:?} is neither sm_80 nor sm_90"));
    text.parse().map(Some).map_err(unknown)
}
