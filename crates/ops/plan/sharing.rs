//! Shares out the rows among clusters, so that a thread's spans are aligned in all that it takes.

use super::{
    Plan, Problem,
    placement::{fuses, keeps_sums},
};
use rowfuse_rows::{Framing, LINE_BYTES, TilingPlan};

pub const SECTOR_BYTES: u32 = 32;

/// Where a warp's spans start: at as wide a boundary as the team has spare spans for. Off a sector,
/// a background copy asks L2 for everything twice. Kept spans must suit all the rows that they
/// serve, which is not worth many idle multiprocessors.
pub fn boundary(problem: &Problem, plan: Plan, tiling: &TilingPlan, cluster_limit: u32) -> u32 {
    let is_shifted = problem.framing == Framing::Shifted;
    let spare =
        tiling.steps * plan.threads * plan.cluster + u32::from(is_shifted) - problem.spans();
    let usable = |boundary| {
        let unit = grid_unit(problem, plan, tiling, boundary);
        u64::from(cluster_limit / unit * unit)
    };
    let widest = match problem.profile.can_transpose() {
        _ if problem.batch_invariant || problem.period_at(SECTOR_BYTES) == 1 => 16,
        true if fuses(problem, plan) => 16,
        _ if is_shifted && !problem.keeps_spans(plan.schedule) => LINE_BYTES,
        _ if 8 * usable(SECTOR_BYTES) >= 7 * usable(16).max(1) => SECTOR_BYTES,
        _ => 16,
    };
    16 << (spare + 1).min(widest / 16).ilog2()
}

/// With a multiple of this many clusters, all the rows that kept spans serve start alike: those of
/// a team, or of a block that adds up its teams' sums.
fn grid_unit(problem: &Problem, plan: Plan, tiling: &TilingPlan, boundary: u32) -> u32 {
    let period = problem.period_at(boundary);
    match problem.keeps_spans(plan.schedule) {
        false => 1,
        true if shares_spans(problem, plan, tiling) => period,
        true => (period >> plan.teams.trailing_zeros()).max(1),
    }
}

/// Sets the number of clusters, and the rows that each takes. Returns whether those line up.
pub fn share_out_rows(problem: &Problem, plan: Plan, limit: u32, tiling: &mut TilingPlan) -> bool {
    let wanted = problem.shape.rows.div_ceil(plan.teams).max(1);
    // As few as take no more turns, so that none is left to run its last turn alone.
    let clusters = wanted.div_ceil(wanted.div_ceil(limit));
    let shares_spans = shares_spans(problem, plan, tiling);
    // With more stages, a team works out the addresses of later rows even if there are none.
    let unit = match clusters == wanted && plan.stages <= 1 && !shares_spans {
        true => 1,
        false => grid_unit(problem, plan, tiling, tiling.boundary),
    };
    let lines_up = unit <= limit;
    tiling.clusters = match lines_up {
        true => clusters.next_multiple_of(unit).min(limit / unit * unit),
        false => clusters,
    };
    tiling.interleaved = lines_up && shares_spans && unit > 1;
    lines_up
}

/// The clusters of a grid in which each keeps to one section. With more sections than the `limit`
/// of clusters that run at once, they take turns.
pub fn among_sections(problem: &Problem, plan: Plan, limit: u32) -> u32 {
    let wanted = (problem.shape.rows / problem.sections)
        .div_ceil(plan.teams)
        .max(1);
    let each = (limit / problem.sections).max(1);
    problem.sections * wanted.div_ceil(wanted.div_ceil(each))
}

/// Whether the teams of a block all have the spans of its first row.
fn shares_spans(problem: &Problem, plan: Plan, tiling: &TilingPlan) -> bool {
    keeps_sums(problem, plan) && plan.teams > 1 && !tiling.adds_by_column(plan.teams)
}
