//! A transpose through shared memory, so that both the reads and the writes are coalesced.

use rowfuse_device::{Slice, SliceMut, kernel, shared, thread};

/// A block moves a square of this side.
pub const TILE: u32 = 32;
/// A block has `TILE` by this many threads.
pub const BLOCK_ROWS: u32 = 8;
pub const SHARED_BYTES: u32 = 4 * TILE * PITCH as u32;

/// The spare column puts each column of the tile in 32 different banks.
const PITCH: usize = TILE as usize + 1;

kernel! {
    pub fn transpose(input: Slice<f32>, output: SliceMut<f32>, rows: usize, columns: usize) {
        let tile = shared::slice::<f32>();
        let [left, top] = [thread::block_idx_x(), thread::block_idx_y()].map(|it| (it * TILE) as usize);
        let x = thread::thread_idx_x() as usize;
        let own_lines = || (0..TILE / BLOCK_ROWS).map(|turn| (turn * BLOCK_ROWS + thread::thread_idx_y()) as usize);

        for y in own_lines().filter(|y| top + y < rows && left + x < columns) {
            tile.set(y * PITCH + x, input.get((top + y) * columns + left + x));
        }
        thread::sync_threads();
        for y in own_lines().filter(|y| left + y < columns && top + x < rows) {
            output.set((left + y) * rows + top + x, tile.get(x * PITCH + y));
        }
    }
}
