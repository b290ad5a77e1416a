//! A tile of bytes in shared memory, written by columns and read by rows.

use super::run::straddle;
use crate::element::E4m3;
use rowfuse_device::{Packet, shared};

/// It is for a kernel with no other use for shared memory, and with a barrier between writes and reads.
pub(super) struct ByteTile;

impl ByteTile {
    pub const ROWS: u32 = 128;
    pub const ROW_BYTES: u32 = 256;
    pub const SHARED_BYTES: u32 = Self::ROWS * Self::ROW_BYTES;

    /// Sets word number `word` of the 16 rows from `first_row` on.
    ///
    /// # Safety
    /// They lie in the tile, and no other thread uses them.
    pub unsafe fn put(first_row: u32, word: u32, words: [Packet; 4]) {
        for index in 0..16 {
            let address = Self::packet(first_row + index as u32, word / 4) + word % 4 * 4;
            // SAFETY: the caller makes the same promise.
            unsafe { shared::store_word(address, words[index / 4][index % 4]) }
        }
    }

    /// The 16 bytes of `row` from `offset` on.
    ///
    /// # Safety
    /// They lie in the tile, and have been written. With `is_aligned`, `offset` is a multiple of 16.
    pub unsafe fn get(row: u32, offset: u32, is_aligned: bool) -> Packet {
        // SAFETY: the caller makes the same promise.
        let packet = |byte| unsafe { shared::load(Self::packet(row, byte / 16)) };
        match is_aligned {
            true => packet(offset),
            false => straddle::<E4m3>(packet(offset), packet(offset + 15), offset % 16),
        }
    }

    /// The byte of `row` at `offset`, in the low end of a word.
    ///
    /// # Safety
    /// It lies in the tile, and has been written.
    pub unsafe fn byte(row: u32, offset: u32) -> u32 {
        // SAFETY: the caller makes the same promise.
        let word =
            unsafe { shared::load_word(Self::packet(row, offset / 16) + offset % 16 / 4 * 4) };
        word >> (offset % 4 * 8)
    }

    /// Each band of 16 rows has its packets in another order. A warp writes to eight bands at once,
    /// and would otherwise hit the same four banks in all of them.
    fn packet(row: u32, index: u32) -> u32 {
        shared::base() + row * Self::ROW_BYTES + (index ^ (row / 16)) * 16
    }
}
