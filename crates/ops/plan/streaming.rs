//! Plans for a kernel that passes over its row once, and so has nothing to keep on chip.

use super::{
    Placement, Plan, Problem,
    recipe::{Recipe, USUAL_CLUSTER, team_threads},
};
use crate::Schedule;
use rowfuse_runtime::DeviceInfo;

const BLOCK_THREADS: u32 = 128;
/// So many spans a thread make up for its set-up and its reduction.
const STEPS: u32 = 16;
/// The threads that a multiprocessor runs at once.
const RESIDENT_THREADS: u32 = 1024;
const WAVES: u32 = 4;

pub fn plan(problem: &Problem, device: &DeviceInfo) -> Option<Plan> {
    let fitting = RESIDENT_THREADS * device.multiprocessors / problem.shape.rows.max(1);
    // Few rows run in one wave. More run in several, so that the last leaves the GPU idle for little time.
    let (wanted, block_threads) = match fitting {
        256.. => (fitting.min(1 << 12), 4 * BLOCK_THREADS),
        _ => ((WAVES * fitting).max(BLOCK_THREADS), BLOCK_THREADS),
    };
    let threads = problem
        .spans()
        .div_ceil(STEPS)
        .next_power_of_two()
        .min(1 << wanted.ilog2());
    let cluster = threads.div_ceil(block_threads).min(USUAL_CLUSTER);
    let plans = [cluster, 1].map(|cluster| with_team(problem, threads / cluster, cluster));
    plans
        .into_iter()
        .find(|&plan| Placement::exactly(problem, plan, device).is_some())
}

pub fn with_team(problem: &Problem, threads: u32, cluster: u32) -> Plan {
    let threads = team_threads(threads).max(problem.least_threads());
    Plan {
        threads,
        teams: (BLOCK_THREADS / threads).max(1),
        stages: 0,
        ..Recipe::one_turn(Schedule::Tiled, 1, cluster).plan(problem)
    }
}
