//! Step 3: a warp for each row, whose threads add their sums without memory or barriers.

use super::{Args, every};
use rowfuse_device::{WARP_SIZE, thread, warp};

pub fn rms_norm(args: &Args) {
    let Args { x, weight, y, .. } = args;
    let row = row_of_warp();
    let own_columns = || every(WARP_SIZE, warp::lane_id()..x.columns());

    let mut squares = 0.0;
    for column in own_columns() {
        let value = x.get(row, column);
        squares += value * value;
    }
    let rstd = args.rstd(sum_over_warp(squares));

    for column in own_columns() {
        let normalized = x.get(row, column) * rstd;
        y.set(row, column, normalized * weight.get(0, column));
    }
}

/// The block's x is a warp's 32 lanes, and its y is the warps.
pub fn row_of_warp() -> u32 {
    thread::block_idx_x() * thread::block_dim_y() + thread::thread_idx_y()
}

/// Pairs of lanes swap and add their sums. After five rounds, every lane has the total.
pub fn sum_over_warp(mut sum: f32) -> f32 {
    for distance in [16, 8, 4, 2, 1] {
        sum += warp::warp_shuffle_xor(sum, distance);
    }
    sum
}
