//! Plans for problems so small that their time is that of the busiest multiprocessor's few warps.

use super::{
    Keeps, Placement, Plan, Problem,
    recipe::{Recipe, USUAL_CLUSTER},
};
use crate::Schedule;
use rowfuse_runtime::DeviceInfo;

/// With up to this many spans for each multiprocessor, a problem is one of these.
const LATENCY_BOUND_SPANS: u64 = 1024;
/// With up to this many, the GPU is mostly idle.
const NEARLY_IDLE_SPANS: u64 = 256;
/// Spreading a row more thinly than this many spans to a block gains nothing.
const BLOCK_SPANS: u32 = 128;

pub fn is_bound(problem: &Problem, device: &DeviceInfo) -> bool {
    is_within(problem, device, LATENCY_BOUND_SPANS)
}

/// `schedule` is the one that was asked for, or else `Tiled`.
pub fn plan(problem: &Problem, device: &DeviceInfo, schedule: Schedule) -> Option<Plan> {
    if !is_bound(problem, device) {
        return None;
    }
    let legal = |plan: &Plan| Placement::exactly(problem, *plan, device).is_some();
    let (spans, is_idle) = (
        problem.spans(),
        is_within(problem, device, NEARLY_IDLE_SPANS),
    );
    if problem.profile.keeps_spans == Keeps::Always {
        // Few threads, so that the blocks that sum and the next launch fit beside them.
        let (steps, threads) = if is_idle { (1, 512) } else { (2, 384) };
        let cluster = spans.div_ceil(steps * threads).min(USUAL_CLUSTER);
        let recipe = Recipe {
            block_threads: 256,
            ..Recipe::one_turn(schedule, steps, cluster)
        };
        return Some(recipe.plan(problem)).filter(legal);
    }

    // The persistent schedule fetches the vectors beside the row, and need not wait for them afterwards.
    let eager = if problem.profile.has_one_turn_entry && problem.schedule == Schedule::Auto {
        Schedule::Persistent
    } else {
        schedule
    };
    let thin = |schedule, cluster| Recipe::one_turn(schedule, 1, cluster).plan(problem);
    let widest = if spans > 512 * USUAL_CLUSTER {
        16
    } else {
        USUAL_CLUSTER
    };
    let spread = if spans < 2 * BLOCK_SPANS {
        Some(thin(eager, 1)).filter(|plan| is_idle && legal(plan))
    } else {
        (1..=widest.min(spans / BLOCK_SPANS))
            .map(|cluster| evenly(thin(eager, cluster), problem, device))
            .filter(|plan| plan.threads * plan.cluster >= spans && legal(plan))
            .min_by_key(|plan| plan.threads * plan.blocks_per_multiprocessor)
    };
    let cluster = spans.div_ceil(512).next_power_of_two().min(USUAL_CLUSTER);
    spread.or_else(|| Some(thin(schedule, cluster)).filter(legal))
}

/// Blocks that start early go wherever there is room, and would pile up on a few multiprocessors.
/// So each gets room for its share only, and a little to spare for the next launch.
fn evenly(plan: Plan, problem: &Problem, device: &DeviceInfo) -> Plan {
    let clusters = problem.shape.rows.div_ceil(plan.teams);
    let share = clusters.div_ceil(device.resident_clusters[plan.cluster as usize].max(1));
    let with_spare = (5 * clusters * plan.cluster).div_ceil(4 * device.multiprocessors);
    Plan {
        blocks_per_multiprocessor: share.max(with_spare).max(2),
        ..plan
    }
}

pub fn is_within(problem: &Problem, device: &DeviceInfo, spans_each: u64) -> bool {
    let spans = u64::from(problem.shape.rows) * u64::from(problem.spans());
    spans <= spans_each * u64::from(device.multiprocessors)
}
