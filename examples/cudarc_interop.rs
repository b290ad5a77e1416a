//! A program that owns its memory and its stream through cudarc, and lends them to the raw API.
//! Both libraries work in the device's primary context, so nothing is copied or converted.
//!
//! `cargo run --example cudarc_interop`

use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use rowfuse::raw::{Array, Matrix, NormForward, Operation};
use rowfuse::{DType, Device, Error, Norm, Stream};

const ROWS: usize = 256;
const COLUMNS: usize = 4096;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Ask first, because cudarc panics where there is no driver.
    let device = match Device::cuda(0) {
        Err(Error::NoDevice { reason }) => {
            println!("This example needs a GPU, and did not run: {reason}");
            return Ok(());
        }
        opened => opened?,
    };

    // Row r holds r + 1 throughout, which the norm makes 1, so every row of y is the weight.
    let host_x: Vec<f32> = (0..ROWS * COLUMNS)
        .map(|i| (i / COLUMNS + 1) as f32)
        .collect();
    let host_weight: Vec<f32> = (0..COLUMNS).map(|i| 1.0 + i as f32 / 1000.0).collect();

    let stream = CudaContext::new(0)?.new_stream()?;
    let x = stream.clone_htod(&host_x)?;
    let weight = stream.clone_htod(&host_weight)?;
    let mut y = stream.alloc_zeros::<f32>(ROWS * COLUMNS)?;
    {
        // The guards tell cudarc, when they are dropped, that the stream has used the memory.
        let (x, _reads_x) = x.device_ptr(&stream);
        let (weight, _reads_weight) = weight.device_ptr(&stream);
        let (y, _writes_y) = y.device_ptr_mut(&stream);

        let matrix = |address| Matrix::new(address, DType::F32, ROWS, COLUMNS);
        let mut forward = NormForward::new(Norm::Rms, matrix(x), matrix(y), 0.0);
        forward.weight = Some(Array::new(weight, DType::F32, COLUMNS));

        // SAFETY: cudarc's stream is in the primary context of device 0, and outlives this block.
        let borrowed = unsafe { Stream::from_raw(&device, stream.cu_stream().cast()) };
        // SAFETY: the operands have these sizes, and cudarc orders their later uses, and their
        // release, after this stream's work.
        unsafe { forward.launch(&borrowed)? };
    }
    let host_y = stream.clone_dtoh(&y)?;
    stream.synchronize()?;

    for (i, (found, expected)) in host_y.iter().zip(host_weight.iter().cycle()).enumerate() {
        let close = (found - expected).abs() <= 1e-5 * expected;
        assert!(close, "y[{i}] is {found}, not {expected}");
    }
    println!("RMSNorm of {ROWS} x {COLUMNS} in cudarc's buffers is right on {device:?}.");
    Ok(())
}
