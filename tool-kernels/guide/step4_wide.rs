//! Step 4: as step 3, with 16 bytes in every load and store.

use super::{
    Args, LANES, every,
    step3_shuffles::{row_of_warp, sum_over_warp},
};
use rowfuse_device::{WARP_SIZE, warp};

pub fn rms_norm(args: &Args) {
    let Args { x, weight, y, .. } = args;
    let row = row_of_warp();
    let own_columns = || every(WARP_SIZE * LANES, warp::lane_id() * LANES..x.columns());

    let mut squares = 0.0;
    for column in own_columns() {
        let values = x.load(row, column);
        squares += values.dot(values);
    }
    let rstd = args.rstd(sum_over_warp(squares));

    for column in own_columns() {
        let normalized = x.load(row, column) * rstd;
        y.store(row, column, normalized * weight.load(0, column));
    }
}
