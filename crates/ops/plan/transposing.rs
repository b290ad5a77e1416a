//! Plans for a kernel that writes its own transposed copy, from a band of rows in each cluster.

use super::{Placement, Plan, Problem, recipe::Recipe};
use rowfuse_runtime::DeviceInfo;

/// Every legal one in which no block is idle.
pub fn plans(problem: &Problem, device: &DeviceInfo) -> impl Iterator<Item = Plan> {
    let teams = [4, 8, 16]
        .into_iter()
        .flat_map(|threads| (1..=threads).map(move |it| (threads, it)));
    teams.filter_map(|(threads, cluster)| {
        let plan = Recipe::transposing(problem, threads, cluster).plan(problem);
        let steps = Placement::exactly(problem, plan, device)?.tiling.steps;
        (steps * plan.threads * (cluster - 1) < problem.spans()).then_some(plan)
    })
}
