//! A user's program that has cust calls of its own beside rowfuse's. `check-installs.sh` builds it.
//!
//! It runs a norm on the GPU, or with the `sim` feature on the simulator. With neither, every call
//! must return an error.

use cust::{CudaFlags, error::CudaResult, memory::UnifiedBuffer, sys};
use rowfuse::{Buffer, Device, Error, Norm, NormForward, Stream};

fn main() -> Result<(), Error> {
    let own_calls = call_cust();
    for (name, outcome) in &own_calls {
        match outcome {
            Ok(()) => println!("{name}: done"),
            Err(error) => println!("{name}: {error}"),
        }
    }
    let has_driver = own_calls[0].1.is_ok();
    let agree = |(_, outcome): &(_, CudaResult<()>)| outcome.is_ok() == has_driver;
    assert!(own_calls.iter().all(agree), "only some cust calls failed");

    #[cfg(feature = "sim")]
    normalise(&Device::simulator(rowfuse::Architecture::Sm90, 0))?;
    match Device::cuda(0) {
        Err(Error::NoDevice { reason }) if !has_driver => println!("no GPU: {reason}"),
        opened => normalise(&opened?)?,
    }
    Ok(())
}

/// rowfuse makes the first two calls itself, and none of the others.
fn call_cust() -> [(&'static str, CudaResult<()>); 4] {
    let init = cust::init(CudaFlags::empty());
    let context = cust::quick_init();
    let managed = UnifiedBuffer::new(&0u32, 16).map(drop);
    let mut id = [0; 32];
    // SAFETY: the driver writes at most 32 bytes.
    let status = unsafe { sys::cuDeviceGetPCIBusId(id.as_mut_ptr(), 32, 0) };
    let bus = match status {
        sys::CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(cust::error::CudaError::UnknownError),
    };
    [
        ("init", init),
        ("context", context.map(drop)),
        ("managed memory", managed),
        ("PCI address", bus),
    ]
}

fn normalise(device: &Device) -> Result<(), Error> {
    let stream = Stream::new(device)?;
    let mut x = Buffer::from_slice(&stream, &[-4.0f32; 300])?;
    NormForward::in_place(Norm::Rms, x.view_mut([3, 100])?, 0.0).launch(&stream)?;
    assert!(x.to_vec(&stream)?.iter().all(|y| (y + 1.0).abs() < 1e-5));
    println!("RMSNorm is right on {device:?}");
    Ok(())
}
