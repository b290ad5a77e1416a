//! A square of bytes in shared memory, written by columns and read by rows.

use rowfuse_device::{Packet, shared, thread};

pub(super) struct ByteTile;

impl ByteTile {
    pub const SIDE: u32 = 128;
    pub const SHARED_BYTES: u32 = Self::SIDE * Self::SIDE;

    /// Every thread of a block of 8 x 32 calls this, in a kernel with no other use for shared
    /// memory. Thread `(x, y)` brings word `y` of the 16 rows from `16 * x` on, and is handed
    /// packet `x` of four rows, each with its number.
    pub fn exchange(words: [Packet; 4], take: impl Fn(u32, Packet)) {
        let (x, y) = (thread::thread_idx_x(), thread::thread_idx_y());
        for index in 0..16 {
            let word = words[index / 4][index % 4];
            // SAFETY: no other thread writes this word, and barriers fence it from its readers.
            unsafe {
                shared::store_word(Self::packet(16 * x + index as u32, y / 4) + y % 4 * 4, word)
            }
        }
        thread::sync_threads();
        for row in [0, 32, 64, 96].map(|first| first + y) {
            // SAFETY: as above.
            take(row, unsafe { shared::load(Self::packet(row, x)) });
        }
        thread::sync_threads();
    }

    /// Each band of 16 rows has its packets in another order. A warp writes to eight bands at once,
    /// and would otherwise hit the same four banks in all of them.
    fn packet(row: u32, index: u32) -> u32 {
        shared::base() + row * Self::SIDE + (index ^ (row / 16)) * 16
    }
}
