//! The launches of this crate's own kernels.

mod product;
mod softmax;

pub use product::{Step, squared_relu};
pub use softmax::softmax;

use kernels::transpose::{BLOCK_ROWS, SHARED_BYTES, TILE};
use rowfuse_runtime::{Architecture, Buffer, Device, Error, Grid, Result, Stream};

/// A stream of the first GPU, or with no GPU, of the simulator.
pub fn open() -> Result<Stream> {
    match Device::cuda(0) {
        Err(Error::NoDevice { .. }) => Stream::new(&Device::simulator(Architecture::Sm90, 0)),
        opened => Stream::new(&opened?),
    }
}

pub fn add(stream: &Stream, a: &Buffer<f32>, b: &Buffer<f32>) -> Result<Buffer<f32>> {
    let mut sum = Buffer::zeros(stream, a.len().min(b.len()))?;
    let grid = Grid::new(sum.len().div_ceil(256).max(1) as u32, 256);
    stream.launch(&kernels::vector::add, grid, (a, b, &mut sum))?;
    Ok(sum)
}

pub fn transpose(
    stream: &Stream,
    input: &Buffer<f32>,
    [rows, columns]: [usize; 2],
) -> Result<Buffer<f32>> {
    let mut output = Buffer::zeros(stream, input.len())?;
    let blocks = [columns, rows].map(|len| len.div_ceil(TILE as usize) as u32);
    let grid = Grid::new(blocks, [TILE, BLOCK_ROWS]).with_shared_bytes(SHARED_BYTES);
    stream.launch(
        &kernels::transpose::transpose,
        grid,
        (input, &mut output, rows, columns),
    )?;
    Ok(output)
}
