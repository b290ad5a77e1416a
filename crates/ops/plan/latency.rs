//! Plans for problems so small that their time is that of the busiest multiprocessor's few warps.
//!
//! Blocks that start early go wherever there is room, and would pile up on a few multiprocessors.
//! So these plans leave room for only so many.

use super::{
    Keeps, MAX_BLOCK_THREADS, Placement, Plan, Problem, SideWork,
    recipe::{Recipe, USUAL_CLUSTER},
};
use crate::Schedule;
use rowfuse_runtime::DeviceInfo;

/// With up to this many spans for each multiprocessor, each can have a thread of its own.
const LATENCY_BOUND_SPANS: u64 = 1024;
/// A warp for each of a multiprocessor's schedulers.
const ROUND_THREADS: u32 = 128;
/// Spreading a row over smaller blocks than this gains nothing.
const LEAST_BLOCK_THREADS: u32 = 64;

pub fn is_bound(problem: &Problem, device: &DeviceInfo) -> bool {
    is_within(problem, device, LATENCY_BOUND_SPANS)
}

pub fn is_within(problem: &Problem, device: &DeviceInfo, spans_each: u64) -> bool {
    let spans = u64::from(problem.shape.rows) * u64::from(problem.spans());
    spans <= spans_each * u64::from(device.multiprocessors)
}

/// `schedule` is the one that was asked for, or else `Tiled`.
pub fn plan(problem: &Problem, device: &DeviceInfo, schedule: Schedule) -> Option<Plan> {
    let profile = problem.profile;
    if profile.keeps_spans == Keeps::Always {
        return beside_sums(problem, device, schedule).filter(|_| is_bound(problem, device));
    }
    let most_steps = if profile.is_single_pass { 1 } else { 2 };
    if !is_within(problem, device, most_steps * LATENCY_BOUND_SPANS) {
        return None;
    }
    short_threads(problem, device, schedule).or_else(|| {
        let cluster = problem.spans().div_ceil(MAX_BLOCK_THREADS);
        let recipe = Recipe::one_turn(schedule, 1, cluster.next_power_of_two().min(USUAL_CLUSTER));
        let placement = Placement::exactly(problem, recipe.plan(problem), device)?;
        is_bound(problem, device).then_some(placement.plan)
    })
}

/// The same plan for a larger problem, with no room to pile up if all its blocks run at once.
pub fn evenly(problem: &Problem, plan: Plan, device: &DeviceInfo) -> Option<Plan> {
    let even = Plan {
        blocks_per_multiprocessor: share(problem, plan, device),
        ..plan
    };
    // A looping plan needs that room as cache, and side work for blocks of its own.
    let suits = (plan.schedule, plan.stages, plan.blocks_per_multiprocessor)
        == (Schedule::Tiled, 1, 0)
        && problem.profile.side_work == SideWork::None;
    let placement = Placement::exactly(problem, even, device).filter(|_| suits)?;
    (placement.grid.dependent && even.blocks_per_multiprocessor > 1).then_some(even)
}

/// One or two spans for each thread, and all threads at once, with room for the next launch.
fn short_threads(problem: &Problem, device: &DeviceInfo, schedule: Schedule) -> Option<Plan> {
    let profile = problem.profile;
    let in_registers = profile.holds_in_registers
        && matches!(problem.schedule, Schedule::Auto | Schedule::Persistent);
    // An entry that takes two spans at a time is faster than a general one with one.
    let steps: &[u32] = match profile.batches[0] && !in_registers {
        true => &[2],
        false => &[2, 1],
    };
    let clusters = (1..=USUAL_CLUSTER).rev();
    let recipes = clusters.flat_map(|cluster| steps.iter().map(move |&steps| (steps, cluster)));
    let rated = recipes.filter_map(|(steps, cluster)| {
        let schedule = if in_registers {
            Schedule::Persistent
        } else {
            schedule
        };
        let recipe = Recipe {
            block_threads: LEAST_BLOCK_THREADS,
            stages: u32::from(!in_registers),
            ..Recipe::one_turn(schedule, steps, cluster)
        };
        let mut plan = recipe.plan(problem);
        let share = share(problem, plan, device);
        plan.blocks_per_multiprocessor = (2 * share).min(16);
        let Placement { plan, tiling, .. } = Placement::new(problem, plan, device).ok()?;
        let suits = tiling.one_turn
            && share <= plan.blocks_per_multiprocessor
            && tiling.steps <= steps
            && (cluster == 1 || plan.threads >= LEAST_BLOCK_THREADS);
        // A warp waits for the spans of the others on its scheduler, and for its cluster.
        let others = (share * plan.threads * plan.teams).div_ceil(ROUND_THREADS) - 1;
        let cost = 2 * (others * tiling.steps + u32::from(cluster > 1)) + share;
        suits.then_some((cost, plan))
    });
    rated.min_by_key(|(cost, _)| *cost).map(|(_, plan)| plan)
}

/// Few threads, so that the blocks that sum and the next launch fit beside them.
fn beside_sums(problem: &Problem, device: &DeviceInfo, schedule: Schedule) -> Option<Plan> {
    let spans = problem.spans();
    // Clusters of over six blocks are slower, unless the row needs them.
    let least = spans.div_ceil(768).min(USUAL_CLUSTER);
    let clusters = [spans.div_ceil(2 * ROUND_THREADS).min(6).max(least), least];
    let is_roomy = spans <= ROUND_THREADS && is_within(problem, device, LATENCY_BOUND_SPANS / 2);
    clusters.into_iter().find_map(|cluster| {
        let place = |stages| {
            let recipe = Recipe {
                block_threads: 256,
                stages,
                ..Recipe::one_turn(schedule, if is_roomy { 1 } else { 2 }, cluster)
            };
            Placement::exactly(problem, recipe.plan(problem), device)
        };
        let is_held = |it: &Placement| {
            problem.profile.holds_in_registers && it.tiling.one_turn && it.tiling.steps <= 2
        };
        Some(place(0).filter(is_held).or_else(|| place(1))?.plan)
    })
}

/// The blocks of the busiest multiprocessor, if they are spread evenly.
fn share(problem: &Problem, plan: Plan, device: &DeviceInfo) -> u32 {
    let clusters = problem.shape.rows.div_ceil(plan.teams).max(1);
    clusters.div_ceil(device.resident_clusters[plan.cluster as usize].max(1))
}
