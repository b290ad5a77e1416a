//! The simulator as a device. Every call runs at once, so streams mean nothing here.

use super::ptx;
use crate::{Architecture, DeviceInfo, Error, Result};
use cust::{stream::Stream, sys::CUstream};
use gpu_kernels::entry::{Entry, Grid};
use simulator::{Fault, Simulator};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const MULTIPROCESSORS: u32 = 8;
const REGISTERS: u32 = 65536;

pub struct SimulatedGpu {
    simulator: Simulator,
    launched: Box<[AtomicBool]>,
    /// In a dry run, what would have been launched.
    pub log: Option<std::sync::Mutex<Vec<String>>>,
}

impl SimulatedGpu {
    /// A small GPU, with the shared memory of an H100, or for sm_80 the least of that family.
    pub fn open(simulator: Simulator, architecture: Architecture) -> (Self, DeviceInfo) {
        let (compute_capability, shared_per_multiprocessor, largest_cluster) = match architecture {
            Architecture::Sm80 => ((8, 0), 100 << 10, 1),
            Architecture::Sm90 => ((9, 0), 228 << 10, MULTIPROCESSORS),
        };
        let info = DeviceInfo {
            name: "CPU simulator".into(),
            architecture,
            compute_capability,
            driver_version: None,
            multiprocessors: MULTIPROCESSORS,
            memory_bytes: Simulator::MEMORY_BYTES,
            l2_bytes: 1 << 20,

            shared_per_multiprocessor,
            shared_per_block: shared_per_multiprocessor - DeviceInfo::SHARED_RESERVED_PER_BLOCK,
            resident_clusters: std::array::from_fn(|size| match size as u32 {
                size if (1..=largest_cluster).contains(&size) => MULTIPROCESSORS / size,
                _ => 0,
            }),
        };
        let launched = ptx::modules(architecture)
            .iter()
            .map(|_| false.into())
            .collect();
        (
            Self {
                simulator,
                launched,
                log: None,
            },
            info,
        )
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

    pub unsafe fn launch<Args>(
        &self,
        _: CUstream,
        entry: &Entry<Args>,
        grid: &Grid,
        args: &Args,
    ) -> Result<()> {
        self.launched[ptx::index_of(entry)].store(true, Relaxed);
        if grid.block[0] * grid.block[1] * entry.registers > REGISTERS {
            let fault = "its block needs more registers than a multiprocessor has".into();
            return Err(Error::Simulator {
                entry: entry.name,
                fault,
            });
        }
        if let Some(log) = &self.log {
            let [x, y] = grid.block;
            log.lock().unwrap().push(format!(
                "{} <<<{}/{}, {x}x{y}, {}{}>>>",
                entry.name,
                grid.blocks,
                grid.cluster,
                grid.shared_bytes,
                if grid.dependent { ", early" } else { "" }
            ));
            return Ok(());
        }
        let launched = self.simulator.launch(grid, &|| (entry.body)(args));
        launched.map_err(stopped(entry.name))
    }

    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub fn was_launched(&self, module: usize) -> bool {
        self.launched[module].load(Relaxed)
    }
}

fn stopped(entry: &'static str) -> impl Fn(Fault) -> Error {
    move |fault| Error::Simulator {
        entry,
        fault: fault.to_string(),
    }
}
