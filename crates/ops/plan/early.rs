//! How much a launch reads into L2 early: while the kernel before it runs, and for its own later blocks.

use super::{Plan, Problem, Work, memory, placement::keeps_sums};
use rowfuse_rows::TilingPlan;
use rowfuse_runtime::DeviceInfo;

/// For each multiprocessor. It is about what it reads in the 1.5 us between two kernels.
const EARLY_BYTES: f32 = 36_864.0;
/// How far a block looks ahead, for each multiprocessor. Three times as far is slower than not at all.
const AHEAD_BYTES: f32 = 14_000.0;

/// The clusters that read into L2 while the previous kernel ends. They should fill the gap that it
/// leaves in the memory's work, and no more: what comes after them then only queues behind it.
pub fn clusters(
    problem: &Problem,
    plan: Plan,
    tiling: &TilingPlan,
    resident: u32,
    device: &DeviceInfo,
) -> u32 {
    let cluster_bytes = row_bytes(problem) * u64::from(plan.teams * tiling.stages);
    let affordable = (memory::in_flight(EARLY_BYTES, device) as u64
        * u64::from(device.multiprocessors))
    .div_ceil(cluster_bytes);
    let at_once = if tiling.one_turn && tiling.clusters <= resident {
        resident
    } else {
        (3 * resident).div_ceil(4)
    };
    match tiling.one_turn {
        true => affordable.min(at_once.into()) as u32,
        // These keep that much in flight all along.
        false => at_once,
    }
}

/// One that keeps sums ends with a second kernel, and leaves a longer gap, which a long one fills with more
/// turns than it has stages.
pub fn turns(problem: &Problem, plan: Plan, tiling: &TilingPlan) -> u8 {
    let turns = problem.shape.rows / (tiling.clusters * plan.teams);
    tiling.stages as u8 + 2 * u8::from(keeps_sums(problem, plan) && turns >= 12)
}

/// For a grid whose blocks take each other's places. Narrow rows and heavy work cannot spare the instructions.
pub fn rows_ahead(
    problem: &Problem,
    tiling: &TilingPlan,
    resident: u32,
    device: &DeviceInfo,
) -> u32 {
    let least_spans = match problem.profile.work {
        Work::Light => 32,
        _ => 1024,
    };
    if !tiling.one_turn || tiling.clusters <= resident || problem.spans() < least_spans {
        return 0;
    }
    let bytes = memory::in_flight(AHEAD_BYTES, device) as u64 * u64::from(device.multiprocessors);
    bytes.div_ceil(row_bytes(problem).max(1)) as u32
}

fn row_bytes(problem: &Problem) -> u64 {
    16 * u64::from(problem.spans()) * u64::from(problem.staged_slots)
}
