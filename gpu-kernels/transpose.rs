//! The transposed copy of an FP8 output, in two ways.
//!
//! Where a cluster can hold a band of 32 rows, the forward writes it with [`store_band`], and each
//! byte moves through device memory once. Otherwise [`transpose`] follows the forward.

use crate::{
    device::{Packet, convert::permute_bytes, grid, thread},
    row::{ByteTile, Held, Rows, Shape, Source, Team},
};
use core::array;

/// The side of a tile, in bytes.
pub const TILE: u32 = ByteTile::SIDE;
/// A thread's x is its packet of a row of the tile, and its y is its four rows.
pub const BLOCK: [u32; 2] = [TILE / 16, TILE / 4];

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Args {
    /// Of the source.
    pub shape: Shape,
    /// Whether the rows of both matrices are whole, aligned packets.
    pub aligned: bool,
    pub source: Rows,
    pub destination: Rows,
}

/// Writes the bytes that the block's teams have left in `held`. The rows of `destination` are
/// whole, aligned packets.
pub fn store_band(team: &Team, held: &Held, shape: &Shape, destination: Rows) {
    let flipped = Shape::new(shape.columns, shape.rows);
    team.for_each_patch(held, |patch| {
        let squares: [Packet; 4] =
            array::from_fn(|square| flip(array::from_fn(|row| patch.words[4 * square + row])));
        for column in 0..4 {
            let row = flipped.row(patch.first_column + column as u32);
            if row.exists() {
                destination.line(row).store_bytes(
                    patch.first_row,
                    shape.rows,
                    true,
                    squares.map(|square| square[column]),
                );
            }
        }
    });
}

/// A tile passes through shared memory, so that both its reads and its writes are whole lines.
/// Tiles go from the last row up: those rows were written last, and may still be in L2.
pub fn transpose(args: &Args) {
    grid::launch_dependents();
    grid::wait_for_producers();
    let Shape { rows, columns, .. } = args.shape;
    let flipped = Shape::new(columns, rows);
    let (packet, quad) = (thread::thread_idx_x(), thread::thread_idx_y());
    let (tiles_down, tiles_across) = (rows.div_ceil(TILE), columns.div_ceil(TILE).max(1));

    let mut tile = thread::block_idx_x();
    while tile < tiles_down * tiles_across {
        let top = (tiles_down - 1 - tile / tiles_across) * TILE;
        let left = tile % tiles_across * TILE;
        let packets: [Packet; 4] = array::from_fn(|index| {
            let (row, column) = (
                args.shape.row(top + 4 * quad + index as u32),
                left + 16 * packet,
            );
            match row.exists() {
                true => args
                    .source
                    .line(row)
                    .load_bytes(column, columns, args.aligned),
                false => [0; 4],
            }
        });
        let squares: [Packet; 4] = array::from_fn(|word| flip(packets.map(|packet| packet[word])));

        ByteTile::exchange(squares, |tile_row, bytes| {
            let (row, column) = (flipped.row(left + tile_row), top + 16 * packet);
            if row.exists() {
                args.destination
                    .line(row)
                    .store_bytes(column, rows, args.aligned, bytes);
            }
        });
        tile += thread::grid_dim_x();
    }
}

/// Transposes four rows of four bytes.
fn flip([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let interleave = |low, high| [0x5140, 0x7362].map(|picks| permute_bytes(low, high, picks));
    let (upper, lower) = (interleave(a, b), interleave(c, d));
    array::from_fn(|row| permute_bytes(upper[row / 2], lower[row / 2], [0x5410, 0x7632][row % 2]))
}
