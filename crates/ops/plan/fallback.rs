//! What to try when a stream refuses a plan's clusters.

use super::{Placement, Plan, Problem, SideWork, default_plan};
use rowfuse_runtime::DeviceInfo;

/// The default plans for ever smaller clusters. Each comes again with its side work in a second pass,
/// which needs no workspace.
pub fn in_smaller_clusters(problem: &Problem, device: &DeviceInfo) -> Vec<Placement> {
    let (mut device, mut placements) = (device.clone(), Vec::new());
    for largest in [8, 4, 2, 1] {
        device.resident_clusters[largest + 1..].fill(0);
        let plan = default_plan(problem, &device);
        let second_pass = problem.profile.side_work != SideWork::None;
        let plans = [
            plan,
            Plan {
                second_pass,
                ..plan
            },
        ];
        placements.extend(
            plans
                .iter()
                .flat_map(|&plan| Placement::new(problem, plan, &device)),
        );
    }
    placements
}
