//! Time and memory.

use candle_core::{Device, Result};
use std::time::Instant;

/// The wall-clock time of `work` and of all that it queues.
pub fn seconds(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    device.synchronize()?;
    let start = Instant::now();
    work()?;
    device.synchronize()?;
    Ok(start.elapsed().as_secs_f64())
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub use pool::{keep_freed_memory, name, take_peak_bytes};

/// candle allocates from the driver's default pool.
#[cfg(feature = "cuda")]
mod pool {
    use candle_core::{
        Device, Result,
        cuda::{
            WrapErr,
            cudarc::driver::sys::{self, CUmemPool_attribute::*},
        },
    };

    pub fn name(device: &Device) -> Result<String> {
        device.as_cuda_device()?.cuda_stream().context().name().w()
    }

    /// Otherwise every wait returns the free memory to the system, and times are mostly those of
    /// getting it back.
    pub fn keep_freed_memory(device: &Device) -> Result<()> {
        replace(device, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX).map(drop)
    }

    /// The most memory that tensors have held since the last call.
    pub fn take_peak_bytes(device: &Device) -> Result<Option<u64>> {
        device.synchronize()?;
        replace(device, CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)
    }

    fn replace(
        device: &Device,
        attribute: sys::CUmemPool_attribute,
        mut new: u64,
    ) -> Result<Option<u64>> {
        let Device::Cuda(gpu) = device else {
            return Ok(None);
        };
        let (mut pool, mut old) = (std::ptr::null_mut(), 0u64);
        let gpu = gpu.cuda_stream().context().cu_device();
        // SAFETY: the device is open, and both attributes are 64-bit integers.
        unsafe {
            sys::cuDeviceGetMemPool(&mut pool, gpu).result().w()?;
            sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut old).cast())
                .result()
                .w()?;
            sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut new).cast())
                .result()
                .w()?;
        }
        Ok(Some(old))
    }
}

#[cfg(not(feature = "cuda"))]
mod pool {
    use candle_core::{Device, Result};

    pub fn name(device: &Device) -> Result<String> {
        Ok(format!("{device:?}"))
    }

    pub fn keep_freed_memory(_: &Device) -> Result<()> {
        Ok(())
    }

    pub fn take_peak_bytes(_: &Device) -> Result<Option<u64>> {
        Ok(None)
    }
}
