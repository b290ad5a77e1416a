//! The plan that an operation gets unless it brings its own.

use super::{Placement, Plan, Problem, Task, candidates::Recipe};
use crate::{DeviceInfo, Schedule};

pub fn default_plan(problem: &Problem, device: &DeviceInfo) -> Plan {
    let persistent = matches!(
        problem.task,
        Task::Backward(_) | Task::LossBackward { may_skip: true }
    );
    let schedule = match problem.schedule {
        Schedule::Auto if persistent => Schedule::Persistent,
        Schedule::Auto => Schedule::Tiled,
        schedule => schedule,
    };
    let recipe = match schedule {
        Schedule::Persistent => Recipe {
            schedule,
            steps: 2,
            block_threads: 512,
            cluster: 1,
            stages: 3,
        },
        _ => Recipe {
            schedule,
            steps: 4,
            block_threads: 128,
            cluster: 1,
            stages: 1,
        },
    };
    [1, 2, 4, 8, 16]
        .into_iter()
        .map(|cluster| Recipe { cluster, ..recipe }.plan(problem))
        .find(|plan| Placement::new(problem, *plan, device).is_ok())
        .unwrap_or(
            Recipe {
                stages: 0,
                ..recipe
            }
            .plan(problem),
        )
}
