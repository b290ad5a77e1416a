//! Runs GPU kernels on the CPU.
use gpu_kernels::entry::Grid;
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("there is no simulator")]
    Absent,
}
pub struct Simulator;
impl Simulator {
    pub const MEMORY_BYTES: usize = 1 << 30;
    pub fn new(_seed: u64) -> Self {
        Self
    }
    pub unsafe fn on_host_memory(_seed: u64) -> Self {
        Self
    }
    pub fn free_bytes(&self) -> usize {
        0
    }
    pub fn allocate(&self, _bytes: usize) -> Option<u64> {
        None
    }
    pub fn free(&self, _address: u64) {}
    pub fn write(&self, _address: u64, _bytes: &[u8]) -> Result<(), Fault> {
        Err(Fault::Absent)
    }
    pub fn read(&self, _address: u64, _bytes: &mut [u8]) -> Result<(), Fault> {
        Err(Fault::Absent)
    }
    pub fn launch(&self, _grid: &Grid, _body: &dyn Fn()) -> Result<(), Fault> {
        Err(Fault::Absent)
    }
}
