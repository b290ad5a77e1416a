//! Chooses between the kernels and candle's own operations.

use candle_core::{DType, DeviceLocation, Error, Result, Tensor, bail};
use rowfuse::Device;
use std::{
    cell::RefCell,
    collections::btree_map::{BTreeMap, Entry},
    env,
    sync::{LazyLock, Mutex, PoisonError},
};

thread_local! {
    static SIMULATOR: RefCell<Option<Device>> = const { RefCell::new(None) };
}

/// candle's switch for gradients of gradients, which a backward kernel would silently leave out.
static KEEPS_BACKWARD_GRAPH: LazyLock<bool> = LazyLock::new(|| {
    env::var("CANDLE_GRAD_DO_NOT_DETACH").is_ok_and(|value| !matches!(&*value, "" | "0"))
});

/// The device whose kernels take this tensor, or none if candle's operations should.
pub fn for_kernels(tensor: &Tensor) -> Result<Option<Device>> {
    if tensor.dtype() == DType::F64 || *KEEPS_BACKWARD_GRAPH {
        return Ok(None);
    }
    match tensor.device().location() {
        DeviceLocation::Cpu => Ok(SIMULATOR.with_borrow(Clone::clone)),
        DeviceLocation::Cuda { gpu_id } => gpu(gpu_id).map(Some),
        DeviceLocation::Metal { .. } => Ok(None),
    }
}

/// Opens each GPU once, since its kernels stay loaded only while it is open.
fn gpu(ordinal: usize) -> Result<Device> {
    static OPEN: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
    if cfg!(not(feature = "cuda")) {
        bail!("a CUDA tensor needs the feature `cuda` of rowfuse-candle");
    }
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(match open.entry(ordinal) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(place) => {
            let device = Device::cuda(ordinal.try_into()?).map_err(Error::wrap)?;
            place.insert(device).clone()
        }
    })
}

/// Runs `work`, in which this thread's operations on CPU tensors run the GPU's kernels on a
/// simulator. So does their backward, whenever it comes. It is slow, and meant for tests.
#[cfg(feature = "sim")]
pub fn on_simulator<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Device>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SIMULATOR.set(self.0.take());
        }
    }
    // SAFETY: `Call` gives this device nothing but the memory of CPU tensors.
    let simulator = unsafe { Device::simulator_on_host_memory(rowfuse::Architecture::Sm90, 0) };
    let _restore = Restore(SIMULATOR.replace(Some(simulator)));
    work()
}
