//! Step 2: a block for each row, so that neighbouring threads touch neighbouring elements.

use super::{Args, every};
use rowfuse_device::{shared, thread};

pub fn rms_norm(args: &Args) {
    let Args { x, weight, y, .. } = args;
    let row = thread::block_idx_x();
    let own_columns = || every(thread::block_dim_x(), thread::thread_idx_x()..x.columns());

    let mut squares = 0.0;
    for column in own_columns() {
        let value = x.get(row, column);
        squares += value * value;
    }
    let rstd = args.rstd(sum_over_block(squares));

    for column in own_columns() {
        let normalized = x.get(row, column) * rstd;
        y.set(row, column, normalized * weight.get(0, column));
    }
}

/// Adds as a tree: in each round, the lower half of the threads takes in the upper half's sums.
/// The block is a power of two, and has four bytes of shared memory for each thread.
fn sum_over_block(mut sum: f32) -> f32 {
    let me = thread::thread_idx_x();
    let slot = |thread: u32| shared::base() + 4 * thread;
    // SAFETY: a thread writes only its own slot, and never in a round in which another reads it.
    let publish = |sum: f32| unsafe { shared::store_word(slot(me), sum.to_bits()) };
    // SAFETY: every read follows the barrier that follows the write.
    let sum_of = |thread| f32::from_bits(unsafe { shared::load_word(slot(thread)) });

    publish(sum);
    thread::sync_threads();
    let mut half = thread::block_dim_x() / 2;
    while half > 0 {
        if me < half {
            sum += sum_of(me + half);
            publish(sum);
        }
        thread::sync_threads();
        half /= 2;
    }
    sum_of(0)
}
