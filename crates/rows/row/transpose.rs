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
                    (self.0.line(row)).store_bytes(patch.first_row, shape.rows, true, bytes);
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
    aligned: bool,
    source: Rows,
    destination: Rows,
}

impl Transposition {
    /// The side of a tile, in bytes. A block takes one at a time.
    pub const TILE: u32 = ByteTile::SIDE;
    /// A thread's x is its packet of a row of the tile, and its y is its four rows.
    pub const THREADS: [u32; 2] = [Self::TILE / 16, Self::TILE / 4];
    pub const SHARED_BYTES: u32 = ByteTile::SHARED_BYTES;

    /// # Safety
    /// `source` covers `shape`, and `destination` its transpose. With `aligned`, the rows of both are
    /// whole, aligned packets. The blocks have [`Self::THREADS`] and [`Self::SHARED_BYTES`].
    pub unsafe fn new(shape: Shape, aligned: bool, source: Rows, destination: Rows) -> Self {
        Self {
            shape,
            aligned,
            source,
            destination,
        }
    }

    /// A tile passes through shared memory, so that both its reads and its writes are whole lines.
    /// Tiles go from the last row up: those rows were written last, and may still be in L2.
    pub fn run(&self) {
        const TILE: u32 = Transposition::TILE;
        grid::launch_dependents();
        grid::wait_for_producers();
        let Shape { rows, columns, .. } = self.shape;
        let flipped = Shape::new(columns, rows);
        let (packet, quad) = (thread::thread_idx_x(), thread::thread_idx_y());
        let (tiles_down, tiles_across) = (rows.div_ceil(TILE), columns.div_ceil(TILE).max(1));

        let mut tile = thread::block_idx_x();
        while tile < tiles_down * tiles_across {
            let top = (tiles_down - 1 - tile / tiles_across) * TILE;
            let left = tile % tiles_across * TILE;
            let packets: [Packet; 4] = array::from_fn(|index| {
                let row = self.shape.row(top + 4 * quad + index as u32);
                match row.exists() {
                    true => (self.source.line(row)).load_bytes(
                        left + 16 * packet,
                        columns,
                        self.aligned,
                    ),
                    false => [0; 4],
                }
            });
            let squares: [Packet; 4] =
                array::from_fn(|word| flip(packets.map(|packet| packet[word])));

            ByteTile::exchange(squares, |tile_row, bytes| {
                let (row, column) = (flipped.row(left + tile_row), top + 16 * packet);
                if row.exists() {
                    (self.destination.line(row)).store_bytes(column, rows, self.aligned, bytes);
                }
            });
            tile += thread::grid_dim_x();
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

    /// The entry takes the transposition to be aligned.
    #[inline(always)]
    pub fn aligned_transposition(&mut self, transposition: &mut Transposition) {
        self.fix(&mut transposition.aligned, true);
    }
}

/// Transposes four rows of four bytes.
fn flip([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let interleave = |low, high| [0x5140, 0x7362].map(|picks| permute_bytes(low, high, picks));
    let (upper, lower) = (interleave(a, b), interleave(c, d));
    array::from_fn(|row| permute_bytes(upper[row / 2], lower[row / 2], [0x5410, 0x7632][row % 2]))
}
