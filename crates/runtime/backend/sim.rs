//! The simulator as a device. Every call runs at once, so streams mean nothing here.

use super::driver::INVALID_CLUSTER_SIZE;
use crate::{Architecture, DeviceInfo, Error, Result};
use cust::{stream::Stream, sys::CUstream};
use rowfuse_device::{Grid, Kernel, Module, tma::Mapped};
use rowfuse_simulator::{Fault, Simulator};
use std::{
    collections::BTreeSet,
    sync::{Mutex, MutexGuard, PoisonError},
};

const MULTIPROCESSORS: u32 = 8;
const REGISTERS: u64 = 65536;

pub struct SimulatedGpu {
    simulator: Simulator,
    info: DeviceInfo,
    loaded: Mutex<BTreeSet<&'static str>>,
    /// In a dry run, what would have been launched.
    noted: Option<Mutex<Vec<(&'static str, Grid)>>>,
}

/// A small GPU, with the shared memory of an H100, or for sm_80 the least of that family.
pub fn small_gpu(architecture: Architecture) -> DeviceInfo {
    let (compute_capability, shared_per_multiprocessor, largest_cluster) = match architecture {
        Architecture::Sm80 => ((8, 0), 100 << 10, 1),
        Architecture::Sm90 => ((9, 0), 228 << 10, MULTIPROCESSORS),
    };
    DeviceInfo {
        name: "CPU simulator".into(),
        architecture,
        compute_capability,
        driver_version: None,
        multiprocessors: MULTIPROCESSORS,
        memory_bytes: Simulator::MEMORY_BYTES,
        l2_bytes: 1 << 20,
        memory_bandwidth: 0,
        shared_per_multiprocessor,
        resident_clusters: std::array::from_fn(|size| match size as u32 {
            size if (1..=largest_cluster).contains(&size) => MULTIPROCESSORS / size,
            _ => 0,
        }),
    }
}

impl SimulatedGpu {
    pub fn new(simulator: Simulator, info: DeviceInfo, is_dry: bool) -> Self {
        Self {
            simulator,
            info,
            loaded: Mutex::default(),
            noted: is_dry.then(Mutex::default),
        }
    }

    pub fn new_stream(&self) -> Result<Option<Stream>> {
        Ok(None)
    }

    pub fn free_bytes(&self) -> Result<usize> {
        Ok(self.simulator.free_bytes())
    }

    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        self.simulator
            .allocate(bytes)
            .ok_or(Error::OutOfMemory { bytes })
    }

    pub unsafe fn free(&self, address: u64) {
        self.simulator.free(address);
    }

    pub unsafe fn write(&self, _: CUstream, address: u64, bytes: &[u8]) -> Result<()> {
        self.simulator
            .write(address, bytes)
            .map_err(stopped("a copy"))
    }

    pub unsafe fn read(&self, _: CUstream, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.simulator
            .read(address, bytes)
            .map_err(stopped("a copy"))
    }

    pub unsafe fn fill(&self, _: CUstream, address: u64, len: usize, byte: u8) -> Result<()> {
        self.simulator
            .write(address, &vec![byte; len])
            .map_err(stopped("a fill"))
    }

    pub unsafe fn synchronize(&self, _: CUstream) -> Result<()> {
        Ok(())
    }

    pub unsafe fn launch<P>(
        &self,
        _: CUstream,
        kernel: &'static Kernel<P>,
        grid: &Grid,
        parameters: &P,
        maps: &[Mapped],
    ) -> Result<()> {
        let module = kernel.module();
        self.preload(module)?;
        if let Some(limit) = self.broken_limit(module, grid) {
            let (entry, fault) = (module.name, limit.into());
            return Err(Error::Simulator { entry, fault });
        }
        if let Some(noted) = &self.noted {
            lock(noted).push((module.name, *grid));
            return Ok(());
        }
        // It answers as a stream does that has only a part of the GPU.
        if grid.cluster > MULTIPROCESSORS {
            let (action, message) = ("launch a kernel", "invalid cluster size".into());
            return Err(Error::Driver {
                action,
                code: INVALID_CLUSTER_SIZE,
                message,
            });
        }
        let body = kernel.body().expect("the simulator turns on the bodies");
        let launched = self
            .simulator
            .launch_with_maps(grid, maps, &|| body(parameters));
        launched.map_err(stopped(module.name))
    }

    /// What this GPU would refuse to launch.
    fn broken_limit(&self, module: &Module, grid: &Grid) -> Option<&'static str> {
        let registers = self.info.architecture.registers_of(module).unwrap_or(0);
        let clusters = self.info.resident_clusters.get(grid.cluster as usize);
        if grid.threads.count().saturating_mul(registers.into()) > REGISTERS {
            Some("its block needs more registers than a multiprocessor has")
        } else if grid.shared_bytes > self.info.shared_per_block() {
            Some("its block needs more shared memory than this GPU has")
        } else if clusters.is_none_or(|count| *count == 0) {
            Some("this GPU has no such clusters")
        } else {
            None
        }
    }

    pub fn preload(&self, module: &'static Module) -> Result<()> {
        lock(&self.loaded).insert(module.name);
        Ok(())
    }

    pub fn loaded_kernels(&self) -> Vec<&'static str> {
        lock(&self.loaded).iter().copied().collect()
    }

    pub fn take_launches(&self) -> Vec<(&'static str, Grid)> {
        (self.noted.as_ref()).map_or_else(Vec::new, |noted| std::mem::take(&mut lock(noted)))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn stopped(entry: &'static str) -> impl Fn(Fault) -> Error {
    move |fault| Error::Simulator {
        entry,
        fault: fault.to_string(),
    }
}
