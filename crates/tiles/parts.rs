//! The second kernel of a product whose K was cut into parts. It adds them in order, so the result
//! has the same bits on every run.

use crate::{Epilogue, F32, Fragment, Input, PANEL, Raster, Tile, Writer};
use rowfuse_device::{WARP_SIZE, grid, thread};

/// Adds up the `count` results of `tiles`, which fill the aligned matrix `parts`, and hands the epilogue the sums.
/// Each warp of the grid takes a fragment, and they go along the rows.
#[inline(always)]
pub fn sum_parts(parts: &Input<F32>, count: u32, tiles: &Raster, epilogue: &impl Epilogue) {
    grid::wait_for_producers();
    grid::launch_dependents();
    let warp = (thread::index_1d() / WARP_SIZE as usize) as u32;
    let across = parts.0.columns.div_ceil(PANEL).max(1);
    let (row, column) = (warp / across * Fragment::ROWS, warp % across * PANEL);
    let part_rows = tiles.part_rows();
    if row >= part_rows {
        return;
    }
    // Two at a time. One after the last lies beyond the edge.
    let mut sums = Fragment::zeros([row, column]);
    for part in (0..count).step_by(2) {
        let [one, next] =
            [part, part + 1].map(|it| parts.start_loading([it * part_rows + row, column]));
        sums = sums + one + next;
    }
    let tile = Tile {
        row: tiles.rows().start + row,
        column,
        end_row: tiles.rows().end,
        ..Tile::default()
    };
    tile.finish(0, &[sums.values], epilogue, &mut { Writer::DIRECT });
}
