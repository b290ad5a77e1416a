//! Makes a cell's data on the device, and picks samples out of its results.
//!
//! An element is a function of the seed and its index alone, so the grid does not change it.

use super::view::{Packets, Table, thread_in_grid};
use core::f32::consts::{LN_2, PI};
use rowfuse_device::math;
use rowfuse_rows::{Float, entries};

/// Fills with `offset + scale * r`. One thread makes one packet.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct FillArgs {
    pub out: Packets,
    pub seed: u64,
    pub offset: f32,
    pub scale: f32,
    /// Whether `r` is a standard normal value, or uniform between 0 and 1.
    pub normal: bool,
}

fn fill<T: Float>(args: &FillArgs) {
    let draw = |index: u64| {
        let bits = random_bits(args.seed, index);
        let [first, second] = [bits as u32, (bits >> 32) as u32].map(uniform);
        let standard = if args.normal {
            normal(first, second)
        } else {
            first
        };
        math::fma(standard, args.scale, args.offset)
    };
    let mut packet = [0; 4];
    for (place, word) in (0..4).zip(&mut packet) {
        let index = (4 * u64::from(thread_in_grid()) + place) * T::PER_WORD as u64;
        *word = T::pack(&[draw(index), draw(index + 1)]);
    }
    args.out.set(thread_in_grid(), packet);
}

/// Fills with i64 class indices. One thread makes one packet.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct TargetArgs {
    pub out: Packets,
    pub seed: u64,
    pub classes: u32,
}

fn targets(args: &TargetArgs) {
    let bits = random_bits(args.seed, thread_in_grid().into());
    let class = |bits: u32| ((u64::from(bits) * u64::from(args.classes)) >> 32) as u32;
    let packet = [class(bits as u32), 0, class((bits >> 32) as u32), 0];
    args.out.set(thread_in_grid(), packet);
}

/// Copies one column of `table` into the single row of `out`. One thread copies one element.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct ColumnArgs {
    pub table: Table,
    pub out: Table,
    pub column: u32,
}

fn column(args: &ColumnArgs) {
    let row = thread_in_grid();
    args.out
        .set_bits((0, row), args.table.bits((row, args.column)));
}

/// Output number `index` of the SplitMix64 generator.
fn random_bits(seed: u64, index: u64) -> u64 {
    let state = seed.wrapping_add((index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let state = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let state = (state ^ state >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    state ^ state >> 31
}

/// Strictly between 0 and 1.
fn uniform(bits: u32) -> f32 {
    ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32
}

/// The Box-Muller transform. Half a turn gives the sine all its values, and a short series.
fn normal(first: f32, second: f32) -> f32 {
    // The approximate logarithm may cross zero just below 1.
    let radius_squared = (-2.0 * LN_2 * math::log2(first)).max(f32::EPSILON);
    let angle = PI * (second - 0.5);
    let term = |sum: f32, divisor: f32| 1.0 - angle * angle * divisor.recip() * sum;
    let sine = angle * term(term(term(term(1.0, 72.0), 42.0), 20.0), 6.0);
    radius_squared * math::rsqrt(radius_squared) * sine
}

entries! {
    pub static FILL: FillArgs = fill::<T> => {
        bench_fill: [F32, F16, Bf16];
    }
    pub static TARGETS: TargetArgs = targets => {
        bench_targets: [F32];
    }
    pub static COLUMN: ColumnArgs = column => {
        bench_column: [F32];
    }
}
