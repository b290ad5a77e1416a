//! The transposed copy of a matrix of bytes, in two ways.
//!
//! Where a cluster can hold a band of 32 rows, the kernel that makes them writes [`Bands`], and each
//! byte moves through global memory once. Otherwise a [`Transposition`] follows that kernel.

use super::{Format, Held, Rows, Shape, Source, Team, byte_tile::ByteTile};
use crate::Specialiser;
use core::array;
use rowfuse_device::{Packet, convert::permute_bytes, grid, thread};

/// The transposed output of a kernel whose blocks each have one band of rows.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bands(Rows);

impl Bands {
    pub const ABSENT: Self = Self(Rows::ABSENT);

    /// # Safety
    /// `bytes` has a row of whole, aligned packets for each column of the kernel's domain. The kernel's
    /// elements have 16 bits, and its tiling is aligned, on chip and of one turn, with
    /// [`BAND_ROWS`](super::BAND_ROWS) teams.
    pub unsafe fn new(bytes: Rows) -> Self {
        Self(bytes)
    }

    pub fn is_present(&self) -> bool {
        self.0.is_present()
    }

    /// Writes the bytes that the block's teams have [left](Held::replace) in `held`. Every thread of the
    /// block calls this.
    pub fn store(&self, team: &Team, held: &Held) {
        if !self.is_present() {
            return;
        }
        let shape = team.tiling.plan.shape;
        let flipped = Shape::new(shape.columns, shape.rows);
        team.for_each_patch(held, |patch| {
            let squares: [Packet; 4] =
                array::from_fn(|square| flip(array::from_fn(|row| patch.words[4 * square + row])));
            for column in 0..4 {
                let row = flipped.row(patch.first_column + column as u32);
                if row.exists() {
                    let bytes = squares.map(|square| square[column]);
                    (self.0.line(row)).store_bytes(patch.first_row, 16, shape.rows, bytes);
                }
            }
        });
    }
}

/// All the arguments of a kernel that transposes bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Transposition {
    shape: Shape,
    /// Whether the rows of the source, and of the destination, are whole, aligned packets.
    aligned: [bool; 2],
    source: Rows,
    destination: Rows,
}

const SECTOR_BYTES: u32 = 32;

impl Transposition {
    /// A thread's x is its packet of a row of the tile, and its y is its four rows in each half.
    pub const THREADS: [u32; 2] = [8, 32];
    pub const SHARED_BYTES: u32 = ByteTile::SHARED_BYTES;

    /// # Safety
    /// `source` covers `shape`, and `destination` its transpose. Each is as aligned as `aligned` says.
    /// The blocks have [`Self::THREADS`] and [`Self::SHARED_BYTES`].
    pub unsafe fn new(shape: Shape, aligned: [bool; 2], source: Rows, destination: Rows) -> Self {
        Self {
            shape,
            aligned,
            source,
            destination,
        }
    }

    /// The tiles down and across the source. A block takes one at a time.
    pub fn tiles(&self) -> [u32; 2] {
        let down = (self.shape.rows + self.overlap()).div_ceil(self.new_rows());
        [down, self.shape.columns.div_ceil(ByteTile::ROWS).max(1)]
    }

    /// Each row of a ragged destination starts at another place in a sector. So a tile also reads the
    /// last rows of the one above, and can then write whole sectors in all of them.
    fn overlap(&self) -> u32 {
        if self.aligned[1] { 0 } else { SECTOR_BYTES }
    }

    fn new_rows(&self) -> u32 {
        ByteTile::ROW_BYTES - self.overlap()
    }

    /// A tile passes through shared memory, so that both its reads and its writes are whole lines.
    /// Tiles go from the last row up: those rows were written last, and may still be in L2.
    pub fn run(&self) {
        grid::launch_dependents();
        grid::wait_for_producers();
        let [down, across] = self.tiles();
        let mut tile = thread::block_idx_x();
        while u64::from(tile) < u64::from(down) * u64::from(across) {
            let top = (down - 1 - tile / across) * self.new_rows();
            let left = tile % across * ByteTile::ROWS;
            self.read_tile(top.wrapping_sub(self.overlap()), left);
            thread::sync_threads();
            self.write_tile(top, left);
            thread::sync_threads();
            tile += thread::grid_dim_x();
        }
    }

    fn read_tile(&self, top: u32, left: u32) {
        let (column, quad) = (16 * thread::thread_idx_x(), thread::thread_idx_y());
        let load = |word: u32, index: usize| {
            let row = self.shape.row(top.wrapping_add(4 * word + index as u32));
            let columns = if row.exists() { self.shape.columns } else { 0 };
            (self.source.line(row)).load_bytes(left + column, columns, self.aligned[0])
        };
        let words = [quad, quad + Self::THREADS[1]];
        let packets: [[Packet; 4]; 2] =
            array::from_fn(|half| array::from_fn(|index| load(words[half], index)));
        for half in 0..2 {
            let squares = array::from_fn(|word| flip(packets[half].map(|packet| packet[word])));
            // SAFETY: each thread of such a block has words of its own.
            unsafe { ByteTile::put(column, words[half], squares) }
        }
    }

    fn write_tile(&self, top: u32, left: u32) {
        let (flipped, is_aligned) = (
            Shape::new(self.shape.columns, self.shape.rows),
            self.aligned[1],
        );
        for quarter in 0..4 {
            let tile_row = quarter * Self::THREADS[1] + thread::thread_idx_y();
            let row = flipped.row(left + tile_row);
            let line = self.destination.line(row);
            let lead = if is_aligned {
                0
            } else {
                line.address as u32 % SECTOR_BYTES
            };
            let first = top.wrapping_sub(lead);
            for half in 0..2 {
                let byte = 16 * (half * Self::THREADS[0] + thread::thread_idx_x());
                if row.exists() && byte < self.new_rows() {
                    // SAFETY: the lead is within the overlap, and a barrier has followed the writes.
                    let bytes = unsafe {
                        ByteTile::get(tile_row, self.overlap() - lead + byte, is_aligned)
                    };
                    line.store_bytes(first.wrapping_add(byte), 16, flipped.columns, bytes);
                }
            }
            if row.exists() && !is_aligned {
                // The packets that hang over either end, a byte from each thread at a time.
                let last = flipped
                    .columns
                    .wrapping_sub(flipped.columns.wrapping_add(lead) % 16);
                for start in [(lead % 16).wrapping_neg(), last] {
                    let offset = start.wrapping_sub(first);
                    let is_partial = start >= flipped.columns.saturating_sub(15);
                    if is_partial && offset < self.new_rows() {
                        for byte in [0, Self::THREADS[0]].map(|it| it + thread::thread_idx_x()) {
                            // SAFETY: as above.
                            let bits = unsafe {
                                ByteTile::byte(tile_row, self.overlap() - lead + offset + byte)
                            };
                            line.store_bytes(
                                start.wrapping_add(byte),
                                1,
                                flipped.columns,
                                [bits; 4],
                            );
                        }
                    }
                }
            }
        }
    }
}

impl Specialiser {
    /// The entry takes the bands to be present, or absent.
    #[inline(always)]
    pub fn bands(&mut self, bands: &mut Bands, present: bool) {
        self.format(
            &mut bands.0,
            if present {
                Format::Native
            } else {
                Format::Absent
            },
        );
    }

    /// The entry takes the source to be aligned, and the destination to be so or not.
    #[inline(always)]
    pub fn transposition(&mut self, transposition: &mut Transposition, is_aligned: bool) {
        self.fix(&mut transposition.aligned, [true, is_aligned]);
    }
}

/// Transposes four rows of four bytes.
fn flip([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let interleave = |low, high| [0x5140, 0x7362].map(|picks| permute_bytes(low, high, picks));
    let (upper, lower) = (interleave(a, b), interleave(c, d));
    array::from_fn(|row| permute_bytes(upper[row / 2], lower[row / 2], [0x5410, 0x7632][row % 2]))
}
