//! Rounds 128 x 128 values to E4M3, as they lie and transposed. A thread has a square of 8 x 8.

use crate::routing::across_warp;
use core::array;
use rowfuse_device::{Packet, SharedSlice, convert::permute_bytes, hint, shared_array, thread};
use rowfuse_rows::{Float, Vector, element::E4m3};
use rowfuse_tiles::{Bf16, F32, Output, SCALED_BLOCK as SIDE};

pub const THREADS: u32 = SQUARES * SQUARES;
/// Those along a side.
const SQUARES: u32 = SIDE / 8;
/// The words from one square's maxima to the next's along a line. The padding spreads them over the banks.
const APART: u32 = SIDE / 2 + 4;

/// Its rows, in 16 bits.
pub type Square = [Packet; 8];

/// One of the two ways round. A *line* is a row of the result.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Cast {
    /// Two values in each element. It may be empty.
    pub pairs: Output<Bf16>,
    /// A row for each 128 values along the lines, and a column for each line or each 128.
    pub scales: Output<F32>,
    pub is_in_blocks: bool,
}

impl Cast {
    #[inline(always)]
    pub fn of_group(&self, group: u32) -> Self {
        Self {
            pairs: self.pairs.of_group(group),
            scales: self.scales.of_group(group),
            ..*self
        }
    }

    fn is_wanted(&self) -> bool {
        !self.pairs.as_input().is_empty()
    }
}

/// The row and the column of this thread's square, in squares.
#[inline(always)]
pub fn own_square() -> [u32; 2] {
    let me = thread::thread_idx_x() % THREADS;
    [me / SQUARES, me % SQUARES]
}

/// Each has one half for the straight result, and one for the transposed one.
struct Shared {
    /// Of each line in each square, in 16 bits.
    maxima: SharedSlice<u32>,
    /// Of each line's scale.
    inverses: SharedSlice<f32>,
    bytes: SharedSlice<[u32; 2]>,
}

#[inline(always)]
fn shared() -> Shared {
    Shared {
        maxima: shared_array![u32; (2 * SQUARES * APART) as usize],
        inverses: shared_array![f32; 2 * SIDE as usize],
        bytes: shared_array![[u32; 2]; (2 * SIDE * SQUARES) as usize],
    }
}

/// Every thread of the block calls it. `corner` is the first row and column of all their squares.
#[inline(always)]
pub fn cast<T: Float>(square: &Square, [straight, transposed]: &[Cast; 2], corner: [u32; 2]) {
    let ([row, column], [down, across]) = (corner, own_square());
    let [of_rows, of_columns] = maxima::<T>(square);
    post_maxima::<T>(0, straight, of_rows, [down, across]);
    post_maxima::<T>(1, transposed, of_columns, [across, down]);
    thread::sync_threads();
    match down < SQUARES / 2 {
        true => find_scale::<T>(0, straight, [row, column]),
        false => find_scale::<T>(1, transposed, [column, row]),
    }
    thread::sync_threads();
    // Unpacked again for each use, the values hold half the registers.
    let rows = || square.map(|packet| Vector::<T>::unpack(packet.map(hint::unhoisted)));
    if straight.is_wanted() {
        post_bytes(0, rows(), [down, across]);
    }
    if transposed.is_wanted() {
        let rows = rows();
        let columns = array::from_fn(|column| Vector::<T>::from_fn(|row| rows[row].lane(column)));
        post_bytes(1, columns, [across, down]);
    }
    thread::sync_threads();
    store(0, straight, [row, column]);
    store(1, transposed, [column, row]);
}

/// The largest magnitude in each row, and in each column.
#[inline(always)]
fn maxima<T: Float>(square: &Square) -> [Packet; 2] {
    let magnitudes = square.map(|row| row.map(|word| word & 0x7FFF_7FFF));
    let of_rows = magnitudes.map(largest::<T, 4>);
    [
        array::from_fn(|at| of_each_half::<T>(of_rows[2 * at], of_rows[2 * at + 1])),
        array::from_fn(|word| largest::<T, 8>(magnitudes.map(|row| row[word]))),
    ]
}

#[inline(always)]
fn largest<T: Float, const COUNT: usize>(words: [u32; COUNT]) -> u32 {
    (1..COUNT).fold(words[0], |so_far, at| T::larger(so_far, words[at]))
}

/// A word with the larger half of each of these.
#[inline(always)]
fn of_each_half<T: Float>(one: u32, other: u32) -> u32 {
    largest::<T, 2>([0x5410, 0x7632].map(|halves| permute_bytes(one, other, halves)))
}

/// `side` is 0 for the straight result, and 1 for the transposed one. `place` is the square's in that.
#[inline(always)]
fn post_maxima<T: Float>(side: u32, cast: &Cast, mut maxima: Packet, mut place: [u32; 2]) {
    if cast.is_in_blocks {
        let of_warp = across_warp(largest::<T, 4>(maxima), T::larger);
        // In these places, each line meets every warp's.
        let [down, across] = own_square();
        (maxima, place) = ([of_each_half::<T>(of_warp, of_warp); 4], [across, down]);
    }
    let first = ((side * SQUARES + place[1]) * APART + 4 * place[0]) as usize;
    (0..4).for_each(|word| shared().maxima.set(first + word, maxima[word]));
}

/// Each thread has one line. It stores the scale, and posts its inverse.
#[inline(always)]
fn find_scale<T: Float>(side: u32, cast: &Cast, [first_line, first_value]: [u32; 2]) {
    if !cast.is_wanted() {
        return;
    }
    let line = thread::thread_idx_x() % SIDE;
    let word = |square| (side * SQUARES + square as u32) * APART + line / 2;
    let words = array::from_fn(|square| shared().maxima.get(word(square) as usize));
    let pair = largest::<T, { SQUARES as usize }>(words);
    // A line of nothing but NaN gets the least scale.
    let [scale, inverse] = scale_for(T::unpack(pair >> (16 * (line % 2)), 0).max(0.0));
    shared()
        .inverses
        .set((side * SIDE + line) as usize, inverse);
    let step = first_value / SIDE;
    let is_last = first_line + SIDE >= cast.pairs.as_input().size()[0];
    match (cast.is_in_blocks, line) {
        (false, _) => cast.scales.set([step, first_line + line], scale),
        (true, 0) => cast.scales.set([step, first_line / SIDE], scale),
        (true, 1..4) if is_last => cast.scales.set([step, first_line / SIDE + line], 1.0),
        _ => {}
    }
}

/// The least normal power of two that brings `largest` down to 448, and its inverse. Dividing by it loses
/// no bit. E4M3 has no infinity, so that stays in the scale.
#[inline(always)]
fn scale_for(largest: f32) -> [f32; 2] {
    // 448 is 1.75 times 2^8, and a greater fraction carries into the exponent.
    let exponent = ((largest.to_bits() + (1 << 21) - 1) >> 23).max(9) - 8;
    match largest {
        f32::INFINITY => [largest, 0.0],
        _ => [exponent, 254 - exponent].map(|it| f32::from_bits(it << 23)),
    }
}

/// The place of a packet of bytes in shared memory. Eight squares below each other have theirs in all banks.
#[inline(always)]
fn packet_at(side: u32, line: u32, packet: u32) -> usize {
    ((side * SIDE + line) * 8 + (packet ^ (line / 8 % 8))) as usize
}

#[inline(always)]
fn post_bytes<T: Float>(side: u32, lines: [Vector<T>; 8], [down, across]: [u32; 2]) {
    let inverses: [f32; 8] = array::from_fn(|line| {
        shared()
            .inverses
            .get((side * SIDE + 8 * down) as usize + line)
    });
    for line in 0..8 {
        let [low, high, ..] = (lines[line] * inverses[line]).pack::<E4m3>(0);
        let packet = packet_at(side, 8 * down, across / 2) + 8 * line;
        shared()
            .bytes
            .set(2 * packet + across as usize % 2, [low, high]);
    }
}

#[inline(always)]
fn store(side: u32, cast: &Cast, [first_line, first_value]: [u32; 2]) {
    if !cast.is_wanted() {
        return;
    }
    let me = thread::thread_idx_x() % THREADS;
    for turn in 0..SIDE * 8 / THREADS {
        let (line, packet) = (turn * (THREADS / 8) + me / 8, me % 8);
        let halves =
            [0, 1].map(|half| shared().bytes.get(2 * packet_at(side, line, packet) + half));
        let bytes = array::from_fn(|word| halves[word / 2][word % 2]);
        (cast.pairs).set_packet([first_line + line, first_value / 2 + 8 * packet], bytes);
    }
}
