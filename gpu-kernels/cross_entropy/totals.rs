//! The sums over all rows. One cluster takes each, in a fixed order.

use super::{Definition, definition::Target};
use core::cell::Cell;
use rowfuse_device::{cluster, flag, grid, thread};
use rowfuse_rows::{
    Domain, Float, Number, Scalars,
    reduce::{Reducer, Sum},
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub domain: Domain,
    pub definition: Definition,
    pub losses: Scalars,
    pub total_loss: Number,
    /// The blocks of the grid.
    pub blocks: u32,
    /// Whether the definition's `denominator` is to be counted.
    pub is_mean: bool,
    pub empty_mean_is_zero: bool,
    /// Whether `sum_losses` stops the device at a target that is out of range.
    pub stops: bool,
}

/// Writes the definition's `denominator` and `class_weight_sum`.
pub fn count<T: Float>(args: &Args) {
    let (
        adder,
        Args {
            domain, definition, ..
        },
    ) = (Adder::start(args.blocks), args);
    if args.is_mean {
        let target =
            |index| definition.target::<T>(domain, definition.targets.get(domain.row(index)));
        let total = adder.sum(domain.rows(), |index| match target(index) {
            Target::Class { weight, .. } => weight,
            _ => 0.0,
        });
        if let Some(total) = total {
            let is_excused = total == 0.0 && args.empty_mean_is_zero;
            definition
                .denominator
                .set::<T>(if is_excused { 1.0 } else { total });
        }
    }
    if definition.class_weight_sum.is_present() {
        let weights = definition.class_weights.line();
        let weight = |class| weights.get::<T>(domain, class).unwrap_or(0.0);
        if let Some(total) = adder.sum(domain.columns(), weight) {
            definition.class_weight_sum.set_single(total);
        }
    }
}

pub fn sum_losses<T: Float>(args: &Args) {
    let adder = Adder::start(args.blocks);
    let denominator = args.definition.denominator.load();
    let (definition, has_bad) = (&args.definition, Cell::new(false));
    let loss = |index| {
        let row = args.domain.row(index);
        let target = definition.targets.get(row.only_if(args.stops));
        let is_bad = matches!(
            definition.target::<T>(&args.domain, target),
            Target::OutOfRange
        );
        has_bad.set(has_bad.get() | is_bad);
        args.losses.get(row).unwrap_or(0.0)
    };
    if let Some(total) = adder.sum(args.domain.rows(), loss) {
        args.total_loss
            .set::<T>(total / denominator.value::<T>().unwrap_or(1.0));
    }
    if has_bad.get() {
        flag::stop();
    }
}

struct Adder {
    reducer: Reducer,
    blocks: u32,
}

impl Adder {
    fn start(blocks: u32) -> Self {
        grid::launch_dependents();
        // SAFETY: the host launches one cluster of these blocks, with the scratch.
        let reducer = unsafe { Reducer::new(blocks) };
        grid::wait_for_producers();
        Self { reducer, blocks }
    }

    /// The grid's first thread gets the sum. `term` is also called for a few indices from `count` on,
    /// where it must give 0.
    fn sum(&self, count: u32, term: impl Fn(u32) -> f32) -> Option<f32> {
        let first = cluster::rank() * thread::block_dim_x() + thread::thread_idx_x();
        let (mut index, step) = (first, self.blocks * thread::block_dim_x());
        let mut own = 0.0;
        while index < count {
            // Four at a time, so that their loads overlap.
            let [a, b, c, d] = [0, 1, 2, 3].map(|ahead| term(index + ahead * step));
            own += (a + b) + (c + d);
            index += 4 * step;
        }
        let Sum([total]) = self.reducer.over_team(Sum([own]));
        (first == 0).then_some(total)
    }
}
