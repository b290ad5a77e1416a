#![doc = include_str!("README.md")]

mod block;
mod clock;
mod cluster;
mod counting;
mod fault;
mod global;
mod machine;
mod mbarrier;
mod pipelines;
mod scheduler;
mod shared;
mod stacks;
mod touches;

pub use fault::{Fault, Report};

use global::Memory;
use rowfuse_device::{Grid, tma::Mapped};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A GPU and its memory. Calls from several host threads take turns.
pub struct Simulator {
    seed: u64,
    memory: Mutex<Memory>,
}

impl Simulator {
    /// The most that can be allocated at one time.
    pub const MEMORY_BYTES: usize = 1 << 30;

    /// `seed` decides the order in which clusters, warps and lanes run.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            memory: Mutex::default(),
        }
    }

    /// A GPU whose device memory is this process's memory. It checks the alignment of an access
    /// there, but cannot know its bounds or whether it was initialised.
    ///
    /// # Safety
    /// Every address that a kernel, [`read`](Self::read) or [`write`](Self::write) touches is valid
    /// for that access, and nothing else uses it in a conflicting way during the call.
    pub unsafe fn on_host_memory(seed: u64) -> Self {
        Self {
            seed,
            // SAFETY: the caller makes the same promise.
            memory: Mutex::new(unsafe { Memory::of_host() }),
        }
    }

    /// What is left to allocate.
    pub fn free_bytes(&self) -> usize {
        self.memory().free_bytes()
    }

    /// The address, a multiple of 256, of `bytes` uninitialised bytes, if that many are free.
    pub fn allocate(&self, bytes: usize) -> Option<u64> {
        self.memory().allocate(bytes)
    }

    /// Ends the allocation that starts at `address`, if there is one.
    pub fn free(&self, address: u64) {
        self.memory().free(address);
    }

    /// Copies from the host.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let written = self.memory().write(address, bytes);
        written.map_err(|violation| violation.by(None))
    }

    /// Uninitialised bytes read as `0xFF`, which is NaN in every float format.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        let read = self.memory().read(address, bytes);
        read.map_err(|violation| violation.by(None))
    }

    /// Runs `body` once for every thread of `grid`, and stops at the first fault. The simulator
    /// stays usable after one. `body` must not call the simulator's own methods.
    pub fn launch(&self, grid: &Grid, body: &dyn Fn()) -> Result<(), Fault> {
        self.launch_with_maps(grid, &[], body)
    }

    /// The same for a kernel that has tensor maps.
    pub fn launch_with_maps(
        &self,
        grid: &Grid,
        maps: &[Mapped],
        body: &dyn Fn(),
    ) -> Result<(), Fault> {
        scheduler::launch(grid, maps, self.seed, &mut self.memory(), body)
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
