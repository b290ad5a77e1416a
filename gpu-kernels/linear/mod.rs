//! `y = (x · weightᵀ + bias) * scale + addends`. It is the tile layer's product, and this epilogue.
//!
//! In the arguments of every product, `Bf16` stands for either 16-bit type. The entry says which.

pub mod entries;
mod joined;

use core::marker::PhantomData;
pub use joined::Joined;
use joined::JoinedFactors;
use rowfuse_rows::Float;
use rowfuse_tiles::{
    Bf16, Chained, Engine, Epilogue, F32, Factor, Factors, Fragment, Input, Listed, Output, Raster,
    Rounded, Scaled, Scales, Tile, Wgmma, Writer,
};

/// Where the sums go. Any matrix but `y` may be empty.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sink<Y> {
    /// One row.
    pub bias: Input<Bf16>,
    pub scale: f32,
    pub addends: [Input<Y>; 2],
    pub y: Joined<Output<Y>>,
    pub is_y_joined_down: bool,
    /// What the rounding of a 16-bit `y` has lost. The two together can be added to as an f32 can.
    pub remainder: Output<Bf16>,
    /// Says that there is only `y`, and that it is aligned.
    pub is_plain: bool,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args<Y> {
    pub x: Joined<Input<Bf16>>,
    pub weight: Joined<Input<Bf16>>,
    /// The steps of those two. Any further ones are those of the adapter.
    pub steps: u32,
    pub low_rank: [Input<Bf16>; 2],
    pub transposed: [bool; 2],
    pub tiles: Listed,
    pub sink: Sink<Y>,
}

/// Each element of the one `x` and the one `weight` is two values in E4M3.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Fp8Args<Y> {
    pub linear: Args<Y>,
    pub scales: Scales,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct SumArgs<Y> {
    pub parts: Input<F32>,
    pub count: u32,
    pub tiles: Raster,
    pub sink: Sink<Y>,
}

/// With a bias of type `T`, and results of type `Y`.
struct Finish<'a, T, Y, Stored>(&'a Sink<Stored>, PhantomData<(T, Y)>);

impl<T: Factor, Y: Float, Stored: Float> Epilogue for Finish<'_, T, Y, Stored> {
    #[inline(always)]
    fn finish<const PANELS: usize>(
        &self,
        tile: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    ) {
        let sink = self.0;
        let first = sink.y.parts[0].of_group(tile.group);
        // The usual way is one short stretch of code. Each jump over another would miss the cache.
        if Y::BYTES == 2 && writer.can_send() && sink.is_plain {
            for sums in &strip {
                let (y, place) =
                    sink.y
                        .find(first, Output::unless, sink.is_y_joined_down, sums.place);
                writer.send(&y.cast::<Y>(), Rounded::of(sums.at(place)));
            }
            return;
        }
        for &(mut sums) in &strip {
            if !sink.bias.is_empty() {
                sums = sums
                    + sink
                        .bias
                        .of_group(tile.group)
                        .cast::<T>()
                        .load_first_row(sums.place);
            }
            if sink.scale != 1.0 {
                sums = sums.map(|sum| sum * sink.scale);
            }
            for addend in &sink.addends[..if Y::BYTES == 2 { 2 } else { 1 }] {
                if !addend.is_empty() {
                    sums = writer.add(&addend.cast::<Y>(), sums);
                }
            }
            if Y::BYTES == 2 && !sink.remainder.as_input().is_empty() {
                let lost = sums.map_vectors::<T>(|sums| sums - sums.rounded());
                writer.store_now(&sink.remainder.cast::<T>(), lost);
            }
            let (y, place) = sink
                .y
                .find(first, Output::unless, sink.is_y_joined_down, sums.place);
            writer.store(&y.cast::<Y>(), sums.at(place));
        }
    }
}

#[inline(always)]
fn joined<E: Engine, T: Factor, Y: Float, Stored: Float>(args: &Args<Stored>) {
    let [low_x, low_weight] = args.low_rank.map(Input::cast::<T>);
    let factors = Chained {
        first: JoinedFactors {
            x: &args.x,
            weight: &args.weight,
            transposed: args.transposed,
            element: PhantomData,
        },
        steps: args.steps,
        second: Factors::new(low_x, low_weight).with_transposed(args.transposed),
    };
    E::multiply(
        &factors,
        &args.tiles,
        &Finish::<T, Y, _>(&args.sink, PhantomData),
    );
}

/// With one `x`, one `weight` and no adapter.
#[inline(always)]
fn plain<E: Engine, T: Factor, Y: Float, Stored: Float>(args: &Args<Stored>) {
    let [x, weight] = [args.x, args.weight].map(|it| it.parts[0].cast::<T>());
    let factors = Factors::new(x, weight).with_transposed(args.transposed);
    E::multiply(
        &factors,
        &args.tiles,
        &Finish::<T, Y, _>(&args.sink, PhantomData),
    );
}

#[inline(always)]
fn in_fp8<T: Factor, Y: Float, Stored: Float>(Fp8Args { linear, scales }: &Fp8Args<Stored>) {
    let factors = |[x, weight]: [Input<Bf16>; 2]| Factors::<T>::new(x.cast(), weight.cast());
    let factors = Chained {
        first: factors([linear.x.parts[0], linear.weight.parts[0]]),
        steps: linear.steps,
        second: factors(linear.low_rank),
    };
    Wgmma::<4>::multiply(
        &Scaled {
            factors,
            scales: *scales,
        },
        &linear.tiles,
        &Finish::<T, Y, _>(&linear.sink, PhantomData),
    );
}

#[inline(always)]
fn sum_parts<T: Factor, Y: Float, Stored: Float>(args: &SumArgs<Stored>) {
    let epilogue = Finish::<T, Y, _>(&args.sink, PhantomData);
    rowfuse_tiles::sum_parts(&args.parts, args.count, &args.tiles, &epilogue);
}
