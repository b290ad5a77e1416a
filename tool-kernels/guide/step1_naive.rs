//! Step 1: a thread for each row, which runs the loops that a CPU would.

use super::Args;
use rowfuse_device::thread;

pub fn rms_norm(args: &Args) {
    let Args { x, weight, y, .. } = args;
    let row = thread::block_idx_x() * thread::block_dim_x() + thread::thread_idx_x();

    // In one chain of thousands of terms, an f32 sum would round the small ones away.
    let mut squares = 0.0;
    for column in 0..x.columns() {
        let value = x.get(row, column);
        squares += f64::from(value * value);
    }
    let rstd = args.rstd(squares as f32);

    for column in 0..x.columns() {
        let normalized = x.get(row, column) * rstd;
        y.set(row, column, normalized * weight.get(0, column));
    }
}
