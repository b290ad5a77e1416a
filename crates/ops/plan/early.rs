//! How much a launch reads into L2 early: while the kernel before it runs, and for its own later blocks.

use super::{Plan, Problem, Work, memory, placement::keeps_sums, recipe::USUAL_CLUSTER};
use rowfuse_rows::{Framing, TilingPlan};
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
/// turns than it has stages. On fast memory, a short or wide one should not hold up that kernel.
pub fn turns(problem: &Problem, plan: Plan, tiling: &TilingPlan, device: &DeviceInfo) -> u8 {
    let (stages, turns) = (
        tiling.stages as u8,
        problem.shape.rows / (tiling.clusters * plan.teams),
    );
    match keeps_sums(problem, plan) {
        true if memory::is_hungry(device) && (turns < 12 || plan.cluster >= USUAL_CLUSTER) => {
            stages.min(2)
        }
        true if turns >= 12 => stages + 2,
        _ => stages,
    }
}

/// For a grid whose blocks take each other's places. Narrow rows cannot spare the instructions.
pub fn rows_ahead(
    problem: &Problem,
    tiling: &TilingPlan,
    resident: u32,
    device: &DeviceInfo,
) -> u32 {
    let (least_spans, bytes) = match problem.profile.work {
        Work::Light => (32, AHEAD_BYTES),
        // These look ahead only once their own row has arrived, and have longer turns.
        Work::Exponential => (1024, 2.5 * AHEAD_BYTES),
        _ => (64, AHEAD_BYTES),
    };
    let gains = problem.profile.looks_ahead
        && problem.framing == Framing::Aligned
        && tiling.on_chip
        && problem.spans() >= least_spans;
    if !gains || !tiling.one_turn || tiling.clusters <= resident {
        return 0;
    }
    let bytes = memory::in_flight(bytes, device) as u64 * u64::from(device.multiprocessors);
    bytes.div_ceil(row_bytes(problem).max(1)) as u32
}

fn row_bytes(problem: &Problem) -> u64 {
    16 * u64::from(problem.spans()) * u64::from(problem.staged_slots)
}
