//! The kernels that pass over the logits.

use super::{
    Definition, Summaries,
    logits::{Logits, RowScalars},
    resuming::{self, Kept},
};
use rowfuse_rows::{Float, Number, Row, Rows, Scalars, Source, Stash, Team, Tiling};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub definition: Definition,
    pub logits: Rows,
    pub gradient: Rows,
    /// A call has at most one of these two.
    pub upstream: Number,
    pub upstream_of_rows: Scalars,
    pub losses: Scalars,
    /// The forward writes it, and the backward reads it.
    pub lse: Scalars,
    /// Only for a shard of the classes.
    pub summaries: Summaries,
    pub bad_target: Scalars,
    pub upstream_seen: Scalars,
    /// The upstream gradient of a call that is given none.
    pub expected_upstream: f32,
    /// Lets the backward skip the rows whose upstream gradient is that one.
    pub holds_gradient: bool,
    /// Whether `losses` are results, and not the terms of one.
    pub divides_rows: bool,
}

/// Each row's loss and, if it is wanted, its gradient.
pub fn forward<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let stash = Stash::new(&team, args.logits);
    // A row that does not exist reads as 0 and stores nothing, so no span need ask whether it does.
    let spans = |row| team.spans::<T>(args.logits.line(row));
    team.start(|row| stash.prefetch(spans(row), row));

    let fetch = |row| stash.fetch(spans(row), row);
    let scalars = |row| RowScalars::load(args, row);
    team.for_each_row_with(
        fetch,
        scalars,
        #[inline(always)]
        |row, scalars| {
            // Any earlier, it would hold up the team's own row.
            team.look_ahead(|row| stash.prefetch(spans(row), row));
            let mut logits = Logits::new(args, row, stash.at(row), spans(row), &scalars);
            let part = logits.measure();
            let softmax = team.combine(part.softmax);
            let spread = part.spread(&team, &args.definition, softmax.max);
            logits.store_result(&team, softmax, part.logit, spread);
            if args.gradient.is_present() {
                logits.store_gradient(softmax, scalars.scale::<T>(args));
            }
        },
    );
}

/// The gradient alone.
pub fn backward<T: Float>(args: &Args) {
    let team = Team::last_rows_first(args.tiling);
    let stash = Stash::new(&team, args.logits);
    let spans = |row| team.spans::<T>(args.logits.line(row)).of(row);
    // One that may have nothing to do reads nothing ahead.
    team.start(|row| stash.prefetch(spans(row), row.only_if(!args.holds_gradient)));
    if resuming::is_all_done::<T>(&team, args) {
        return;
    }

    let fetch = |row: Row| stash.fetch(spans(row), resuming::unless_done(args, row));
    let scalars = |row| (RowScalars::load(args, row), Kept::load(args, row));
    team.for_each_row_with(
        fetch,
        scalars,
        #[inline(always)]
        |row, (scalars, kept)| {
            // A row that is skipped still takes part in its block's reduction, with no columns.
            let row = row.only_if(!resuming::is_done(args, scalars.upstream_of_row));
            let mut logits = Logits::new(args, row, stash.at(row), spans(row), &scalars);
            let softmax = kept.softmax(&team, &mut logits);
            logits.store_gradient(softmax, scalars.scale::<T>(args));
        },
    );
}
