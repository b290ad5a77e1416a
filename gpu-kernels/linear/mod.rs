//! `y = x · weightᵀ + bias`, or that added to `y`. It is the tile layer's product, and this epilogue.

pub mod entries;

use rowfuse_rows::Float;
use rowfuse_tiles::{
    Engine, Epilogue, F32, Factor, Factors, Fragment, Input, Output, Placed, Raster, Tile, Writer,
};

/// Where the sums go. The entry gives the matrices their types.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sink {
    /// One row in the factors' type, or empty.
    pub bias: Placed,
    pub y: Placed,
    /// Only an f32 result is added to.
    pub accumulates: bool,
    /// The rows from one part of K's result to the next's.
    pub part_rows: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub x: Placed,
    pub weight: Placed,
    pub transposed: [bool; 2],
    pub tiles: Raster,
    pub sink: Sink,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct SumArgs {
    pub parts: Placed,
    pub count: u32,
    pub sink: Sink,
}

struct Finish<T, Y> {
    bias: Input<T>,
    y: Output<Y>,
    accumulates: bool,
    part_rows: u32,
}

impl<T: Float, Y: Float> Epilogue for Finish<T, Y> {
    #[inline(always)]
    fn finish<const PANELS: usize>(
        &self,
        tile: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    ) {
        for sums in &strip {
            let [row, column] = sums.place;
            let mut sums = sums.at([row + tile.group * self.part_rows, column]);
            if !self.bias.is_empty() {
                sums = sums + self.bias.load_first_row(sums.place);
            }
            if self.accumulates {
                sums = sums + self.y.load(sums.place);
            }
            writer.store(&self.y, sums);
        }
    }
}

impl Sink {
    /// # Safety
    /// The matrices have these types.
    #[inline(always)]
    unsafe fn typed<T: Float, Y: Float>(&self) -> Finish<T, Y> {
        // SAFETY: the caller makes the same promise.
        let (bias, y) = unsafe { (Input::new(self.bias), Output::new(self.y)) };
        Finish {
            bias,
            y,
            accumulates: Y::BYTES == 4 && self.accumulates,
            part_rows: if Y::BYTES == 4 { self.part_rows } else { 0 },
        }
    }
}

#[inline(always)]
fn linear<E: Engine, T: Factor, Y: Float>(args: &Args) {
    // SAFETY: an entry is launched only with matrices of its types.
    let (x, weight, epilogue) = unsafe {
        (
            Input::<T>::new(args.x),
            Input::new(args.weight),
            args.sink.typed::<T, Y>(),
        )
    };
    let factors = Factors::new(x, weight).with_transposed(args.transposed);
    E::multiply(&factors, &args.tiles, &epilogue);
}

#[inline(always)]
fn sum_parts<T: Float, Y: Float>(args: &SumArgs) {
    // SAFETY: as above.
    let (parts, epilogue) = unsafe { (Input::<F32>::new(args.parts), args.sink.typed::<T, Y>()) };
    rowfuse_tiles::sum_parts(&parts, args.count, &epilogue);
}
