//! Step 5: a block for each row, which reads it once and keeps it in shared memory.

use super::{Args, stretch::Stretch};
use rowfuse_device::thread;
use rowfuse_rows::reduce::{self, Sum};

pub fn rms_norm(args: &Args) {
    let Args { x, weight, y, .. } = args;
    let row = thread::block_idx_x();
    let stretch = Stretch::fetch(*x, row, 0, 1);

    let own = stretch.vectors().map(|(_, x)| x.dot(x)).sum();
    // SAFETY: a stretch leaves room for the scratch before it.
    let Sum([squares]) = unsafe { reduce::over_block_unchecked(Sum([own])) };
    let rstd = args.rstd(squares);

    for (column, x) in stretch.vectors() {
        y.store(row, column, x * rstd * weight.load(0, column));
    }
}
