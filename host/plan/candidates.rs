//! The plans that the autotuner tries.

use super::{Placement, Plan, Problem, default_plan, placement::MAX_BLOCK_THREADS};
use crate::{DeviceInfo, Result, Schedule};
use gpu_kernels::device::WARP_SIZE;

/// A plan in terms that do not depend on the width of the rows.
#[derive(Clone, Copy)]
pub struct Recipe {
    pub schedule: Schedule,
    /// The spans that each thread should have. It gets more if a block cannot grow.
    pub steps: u32,
    /// A block takes as many teams as fit in this many threads, and at least one.
    pub block_threads: u32,
    pub cluster: u32,
    pub stages: u32,
}

impl Recipe {
    pub fn plan(self, problem: &Problem) -> Plan {
        let threads = match problem.spans().div_ceil(self.steps * self.cluster) {
            threads if threads < WARP_SIZE && self.cluster == 1 => threads.next_power_of_two(),
            threads => threads.next_multiple_of(WARP_SIZE).min(MAX_BLOCK_THREADS),
        };
        Plan {
            schedule: self.schedule,
            threads,
            teams: (self.block_threads / threads).max(1),
            cluster: self.cluster,
            stages: self.stages,
            blocks_per_multiprocessor: 0,
            dependent_launch: true,

            separate_sums: false,
        }
    }
}

pub fn candidates(problem: &Problem, device: &DeviceInfo) -> Result<Vec<Plan>> {
    problem.check_margin(device)?;
    let mut plans = vec![default_plan(problem, device)];
    for (schedule, stages) in [
        (Schedule::Tiled, 1),
        (Schedule::Gather, 1),
        (Schedule::Persistent, 3),
    ] {
        for cluster in [1, 2, 4] {
            for steps in [1, 2, 4, 8] {
                let plan = Recipe {
                    schedule,
                    steps,
                    block_threads: 128,
                    cluster,
                    stages,
                }
                .plan(problem);
                if !plans.contains(&plan) && Placement::new(problem, plan, device).is_ok() {
                    plans.push(plan);
                }
            }
        }
    }
    Ok(plans)
}
