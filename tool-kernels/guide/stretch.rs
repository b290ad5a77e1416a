//! A block's part of a row, in shared memory.

use super::{LANES, Matrix, every};
use rowfuse_device::{
    copy::{self, Route},
    shared, thread,
};
use rowfuse_rows::{
    Vector,
    element::{Bf16, Element},
};

/// `reduce` works at the start of shared memory. This is room for a cluster of 8 blocks of 256
/// threads, in whole 128-byte lines.
const SCRATCH_BYTES: u32 = 3072;

/// The shared memory of a block that keeps one of the `parts` of a row.
pub fn shared_bytes(columns: u32, parts: u32) -> u32 {
    SCRATCH_BYTES + width(columns, parts) * Bf16::BYTES as u32
}

fn width(columns: u32, parts: u32) -> u32 {
    // The compiler keeps a panic path for any divisor that might be 0.
    columns.div_ceil(parts.max(1)).next_multiple_of(LANES)
}

/// A thread reads back just the packets that it fetched, so it needs no barrier.
pub struct Stretch {
    first_column: u32,
    width: u32,
}

impl Stretch {
    /// Copies part number `part` of a row on chip. The block has [`shared_bytes`].
    pub fn fetch(x: Matrix, row: u32, part: u32, parts: u32) -> Self {
        let width = width(x.columns(), parts);
        let first_column = part * width;
        let stretch = Self {
            first_column,
            width: width.min(x.columns().saturating_sub(first_column)),
        };
        // A copy runs in the background, so all of them are in flight before the thread waits.
        for (column, slot) in stretch.own_packets() {
            if let Some(source) = x.locate_packet(row, column) {
                // SAFETY: the packet is aligned and in bounds, and the slot is this thread's.
                unsafe { copy::start(slot, source, true, Route::PastL1) }
            }
        }
        copy::commit();
        copy::wait(0);
        stretch
    }

    /// This thread's values, eight at a time, each with their first column.
    pub fn vectors(&self) -> impl Iterator<Item = (u32, Vector<Bf16>)> {
        self.own_packets().map(|(column, slot)| {
            // SAFETY: the slot is this thread's, and `fetch` has waited for it.
            (column, Vector::unpack(unsafe { shared::load(slot) }))
        })
    }

    /// The column of each, and its slot in shared memory.
    fn own_packets(&self) -> impl Iterator<Item = (u32, u32)> {
        let first = thread::thread_idx_x() * LANES;
        every(thread::block_dim_x() * LANES, first..self.width).map(|offset| {
            let slot = shared::base() + SCRATCH_BYTES + offset * Bf16::BYTES as u32;
            (self.first_column + offset, slot)
        })
    }
}
