//! The plans that the autotuner tries.

use super::{
    Placement, Plan, Problem, SideWork, default_plan,
    recipe::{CLUSTERS, Recipe},
    streaming, summing, transposing,
};
use crate::Schedule;
use rowfuse_runtime::{DeviceInfo, Result};

/// The estimate is too rough to name the best, but good enough to rule out all beyond this many.
const SUMMING_PLANS: usize = 48;

/// Every legal plan that is worth timing, the default one first.
pub fn candidates(problem: &Problem, device: &DeviceInfo) -> Result<Vec<Plan>> {
    problem.check_margin(device)?;
    let default = default_plan(problem, device);
    let mut plans = vec![default];
    let mut offer = |plan: Plan| {
        // Another team would add the row up in another order.
        let same_sums = (plan.threads, plan.cluster) == (default.threads, default.cluster);
        let is_legal = Placement::exactly(problem, plan, device).is_some();
        if is_legal && (same_sums || !problem.batch_invariant) && !plans.contains(&plan) {
            plans.push(plan);
        }
    };
    offer(Plan {
        dependent_launch: false,
        ..default
    });
    for cluster in CLUSTERS {
        if problem.profile.is_single_pass {
            let teams = (3..10)
                .map(|power| 1 << power)
                .filter(|&threads| cluster == 1 || threads >= 128);
            teams.for_each(|threads| offer(streaming::with_team(problem, threads, cluster)));
        }
        for recipe in recipes(problem, cluster) {
            offer(recipe.plan(problem));
        }
    }
    if problem.profile.can_transpose() {
        transposing::plans(problem, device).for_each(&mut offer);
    }
    if let SideWork::ColumnSums { .. } = problem.profile.side_work {
        let mut rated: Vec<_> = summing::rated_plans(problem, device).collect();
        rated.sort_by(|(one, _), (other, _)| one.total_cmp(other));
        rated.dedup();
        rated
            .into_iter()
            .take(SUMMING_PLANS)
            .for_each(|(_, plan)| offer(plan));
    }
    Ok(plans)
}

fn recipes(problem: &Problem, cluster: u32) -> Vec<Recipe> {
    let one_turn = match problem.schedule {
        Schedule::Auto => Schedule::Tiled,
        schedule => schedule,
    };
    let mut recipes = Vec::new();
    for steps in [1, 2, 4, 8, 16] {
        let recipe = Recipe::one_turn(one_turn, steps, cluster);
        recipes.extend([128, 256].map(|block_threads| Recipe {
            block_threads,
            ..recipe
        }));
    }

    match problem.profile.side_work {
        SideWork::ColumnSums { .. } => return recipes,
        SideWork::Transpose { is_fusable: true } => {}
        _ => recipes.extend([1, 2].map(|steps| Recipe {
            stages: u32::from(!problem.profile.holds_in_registers),
            ..Recipe::one_turn(Schedule::Persistent, steps, cluster)
        })),
    }
    for recipe in [2, 4].map(|steps| Recipe::persistent(steps, cluster)) {
        for (share, blocks_per_multiprocessor) in [(1, 1), (2, 1), (2, 2), (4, 4)] {
            let block_threads = recipe.block_threads / share;
            recipes.extend([2, 3].map(|stages| Recipe {
                block_threads,
                blocks_per_multiprocessor,
                stages,
                ..recipe
            }));
        }
    }
    recipes
}
