//! Times the softmax against a copy of the same bytes, and each step of the product. It needs a GPU.

use rowfuse_runtime::{
    Buffer, Device, Grid, Result, Stream, bf16,
    timing::{ColdTimer, Effort},
};
use std::time::Duration;

const SHAPE: [usize; 2] = [8192, 4096];
const LEN: usize = SHAPE[0] * SHAPE[1];
/// M, N and K of the product.
const SIDE: usize = 4096;
/// Calls take turns among this many sets of buffers, so that none finds its input in L2.
const SETS: usize = 8;
const EFFORT: Effort = Effort {
    warmup: Duration::from_millis(50),
    measure: Duration::from_millis(200),
};

fn main() -> Result<()> {
    let stream = &Stream::new(&Device::cuda(0)?)?;
    let mut timer = ColdTimer::new(stream.device())?;
    let mut microseconds = |call: &mut dyn FnMut(usize) -> Result<()>| {
        // SAFETY: every buffer outlives the timing.
        unsafe { timer.time(stream, EFFORT, SETS, call) }.map(|timing| 1e6 * timing.seconds)
    };

    let noise = |index: usize| (index as u32).wrapping_mul(2_654_435_761);
    let logits = Vec::from_iter((0..LEN).map(|index| bf16::from_f32(noise(index) as f32 / 1e9)));
    let packets = Vec::from_iter((0..LEN / 8).map(|index| [noise(index); 4]));
    let (mut rows, mut bytes) = (Vec::new(), Vec::new());
    for _ in 0..SETS {
        rows.push((
            Buffer::from_slice(stream, &logits)?,
            Buffer::zeros(stream, LEN)?,
        ));
        bytes.push((
            Buffer::from_slice(stream, &packets)?,
            Buffer::zeros(stream, LEN / 8)?,
        ));
    }

    let softmax = microseconds(&mut |set| {
        let (x, y) = &mut rows[set];
        own_kernel::softmax(stream, x.view(SHAPE)?, y.view_mut(SHAPE)?)
    })?;
    let mut copy = f64::INFINITY;
    for threads in [128, 256, 512, 1024] {
        copy = copy.min(microseconds(&mut |set| {
            let (from, to) = &mut bytes[set];
            let grid = Grid::new(to.len() as u32 / threads, threads);
            stream.launch(&kernels::vector::copy, grid, (&*from, to))
        })?);
    }
    let percent = 100.0 * copy / softmax;
    println!("{:?}, {SHAPE:?} in bf16", stream.device());
    println!("softmax {softmax:.1} us, copy {copy:.1} us: {percent:.1}% of the copy's speed");

    let signed = |index| bf16::from_f32(noise(index).wrapping_pow(2) as i32 as f32 / 2e9);
    let values = Vec::from_iter((0..SIDE * SIDE).map(signed));
    let matrix = || Buffer::from_slice(stream, &values);
    let (factors, c) = ([&matrix()?, &matrix()?], &mut matrix()?);
    for step in own_kernel::Step::all_on(stream) {
        let time = microseconds(&mut |_| step.multiply(stream, factors, c, [SIDE; 3]))?;
        println!("{step:?}: {:.1} TFLOP/s", 2e-6 * SIDE.pow(3) as f64 / time);
    }
    Ok(())
}
