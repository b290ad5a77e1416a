//! The sums over all rows. One block takes each, in a fixed order.

use super::{Definition, definition::Target};
use rowfuse_device::{grid, thread};
use rowfuse_rows::{
    Domain, Float, Scalars,
    reduce::{self, Sum},
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub domain: Domain,
    pub definition: Definition,
    pub losses: Scalars,
    pub total_loss: Scalars,
    pub empty_mean_is_zero: bool,
}

/// Writes the definition's `denominator` and `class_weight_sum`.
pub fn count<T: Float>(args: &Args) {
    grid::launch_dependents();
    grid::wait_for_producers();
    let Args {
        domain, definition, ..
    } = args;
    if definition.denominator.is_present() {
        let target =
            |index| definition.target::<T>(domain, definition.targets.get(domain.row(index)));
        let total = sum(domain.rows(), |index| match target(index) {
            Target::Class { weight, .. } => weight,
            _ => 0.0,
        });
        let is_excused = total == 0.0 && args.empty_mean_is_zero;
        store(definition.denominator, if is_excused { 1.0 } else { total });
    }
    if definition.class_weight_sum.is_present() {
        let weights = definition.class_weights.line();
        let total = sum(domain.columns(), |class| {
            weights.get::<T>(domain, class).unwrap_or(0.0)
        });
        store(definition.class_weight_sum, total);
    }
}

pub fn sum_losses(args: &Args) {
    grid::launch_dependents();
    grid::wait_for_producers();
    let denominator = args.definition.denominator.get_single().unwrap_or(1.0);
    let loss = |index| args.losses.get(args.domain.row(index)).unwrap_or(0.0);
    store(args.total_loss, sum(args.domain.rows(), loss) / denominator);
}

/// `term` is also called for a few indices from `count` on, where it must give 0.
fn sum(count: u32, term: impl Fn(u32) -> f32) -> f32 {
    let (mut index, step) = (thread::thread_idx_x(), thread::block_dim_x());
    let mut own = 0.0;
    while index < count {
        // Four at a time, so that their loads overlap.
        let [a, b, c, d] = [0, 1, 2, 3].map(|ahead| term(index + ahead * step));
        own += (a + b) + (c + d);
        index += 4 * step;
    }
    // SAFETY: the host gives these kernels the scratch.
    unsafe { reduce::over_block_unchecked(Sum([own])) }.0[0]
}

fn store(destination: Scalars, value: f32) {
    if thread::thread_idx_x() == 0 {
        destination.set_single(value);
    }
}
