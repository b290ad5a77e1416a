//! How much a dependent launch reads into L2 while the kernel before it is still running.

use super::{Plan, Problem, memory, placement::keeps_sums};
use rowfuse_rows::TilingPlan;
use rowfuse_runtime::DeviceInfo;

/// For each multiprocessor. It is about what it reads in the 1.5 us between two kernels.
const EARLY_BYTES: f32 = 36_864.0;

/// The clusters that read into L2 while the previous kernel ends. They should fill the gap that it
/// leaves in the memory's work, and no more: what comes after them then only queues behind it.
pub fn clusters(
    problem: &Problem,
    plan: Plan,
    tiling: &TilingPlan,
    resident: u32,
    device: &DeviceInfo,
) -> u32 {
    let row_bytes = 16 * u64::from(problem.spans()) * u64::from(problem.staged_slots);
    let cluster_bytes = row_bytes * u64::from(plan.teams * tiling.stages);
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
pub fn turns(problem: &Problem, plan: Plan, tiling: &TilingPlan) -> u32 {
    let turns = problem.shape.rows / (tiling.clusters * plan.teams);
    tiling.stages + 2 * u32::from(keeps_sums(problem, plan) && turns >= 12)
}
