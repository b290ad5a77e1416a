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
/// With so many threads for each multiprocessor, the last ones to run leave it idle for little time.
const THREADS_EACH: u64 = 8192;

pub fn plan(problem: &Problem, device: &DeviceInfo) -> Option<Plan> {
    let wanted =
        THREADS_EACH * u64::from(device.multiprocessors) / u64::from(problem.shape.rows.max(1));
    let most = problem.spans().div_ceil(STEPS);
    let threads = wanted.clamp(BLOCK_THREADS.into(), 1 << 12) as u32;
    let threads = threads.min(most).next_power_of_two();
    let cluster = threads.div_ceil(2 * BLOCK_THREADS).min(USUAL_CLUSTER);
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
