//! The plans that the autotuner tries.

use super::{
    Placement, Plan, Problem, SideWork, Task, default_plan,
    recipe::{CLUSTERS, Recipe},
};
use crate::{DeviceInfo, Result, Schedule};

/// Every legal plan that is worth timing, the default one first.
pub fn candidates(problem: &Problem, device: &DeviceInfo) -> Result<Vec<Plan>> {
    problem.check_margin(device)?;
    let default = default_plan(problem, device);
    let mut plans = vec![default];
    let mut offer = |plan: Plan| {
        // Another team would add the row up in another order.
        let same_sums = (plan.threads, plan.cluster) == (default.threads, default.cluster);
        let is_legal = Placement::new(problem, plan, device).is_ok();
        if is_legal && (same_sums || !problem.batch_invariant) && !plans.contains(&plan) {
            plans.push(plan);
        }
    };
    offer(Plan {
        dependent_launch: false,
        ..default
    });
    for cluster in CLUSTERS {
        for recipe in recipes(problem, cluster) {
            offer(recipe.plan(problem));
        }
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

    let mut persistent = vec![
        Recipe::persistent(2, cluster),
        Recipe::persistent(4, cluster),
    ];
    match (problem.task, problem.side_work) {
        (Task::Backward(_), SideWork::Fusable) => {
            persistent = vec![Recipe::summing(problem, cluster)]
        }
        (Task::Forward(_), SideWork::Fusable) => {
            recipes.extend([4, 8, 16].map(|threads| Recipe::transposing(problem, threads, cluster)))
        }
        _ => recipes.push(Recipe::one_turn(Schedule::Persistent, 1, cluster)),
    }
    for recipe in persistent {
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
