//! Plans for a backward that keeps its sums down the columns.
//!
//! Its teams have only a few sizes, so no one recipe suits every width. All recipes are ranked by an
//! estimate of their time. Its constants are fitted to sweeps on an H100, in microseconds.

use super::{
    Placement, Plan, Problem,
    placement::SECTOR_BYTES,
    recipe::{CLUSTERS, Recipe},
};
use crate::DeviceInfo;
use gpu_kernels::{device::WARP_SIZE, row::Framing};

/// A multiprocessor's share of the memory's bandwidth.
const BYTES_PER_MICROSECOND: f32 = 22_700.0;
/// What a multiprocessor should have on its way. With more, blocks drift apart, and the memory has
/// to serve them from all over. A cluster waits for its slowest block, and wants more for each.
const BYTES_IN_FLIGHT: f32 = 24_000.0;
const BYTES_FOR_EACH_BLOCK: f32 = 2_800.0;
/// The turns that it takes them to drift.
const DRIFTING_TURNS: f32 = 20.0;

/// The legal plans among the recipes, each with its estimate.
pub fn rated_plans(problem: &Problem, device: &DeviceInfo) -> impl Iterator<Item = (f32, Plan)> {
    let recipes = CLUSTERS.into_iter().flat_map(move |cluster| {
        (2..=problem.most_steps).flat_map(move |steps| recipes(steps, cluster))
    });
    recipes.filter_map(|recipe| {
        let plan = recipe.plan(problem);
        let placement = Placement::exactly(problem, plan, device)?;
        // Teams within a warp gain nothing from a cluster.
        (plan.cluster == 1 || plan.threads >= WARP_SIZE)
            .then(|| (estimate(problem, &placement, device), plan))
    })
}

fn recipes(steps: u32, cluster: u32) -> impl Iterator<Item = Recipe> {
    let blocks = [
        (1, 256),
        (1, 384),
        (1, 512),
        (2, 128),
        (2, 192),
        (2, 256),
        (3, 128),
    ];
    blocks
        .into_iter()
        .flat_map(move |(blocks_per_multiprocessor, block_threads)| {
            (1..=4).map(move |stages| Recipe {
                block_threads,
                blocks_per_multiprocessor,
                stages,
                second_pass: false,
                ..Recipe::persistent(steps, cluster)
            })
        })
}

/// The turns take as long as their bytes or their instructions do, and then the sums are added up.
fn estimate(problem: &Problem, placement: &Placement, device: &DeviceInfo) -> f32 {
    let Placement { plan, layout, .. } = *placement;
    // What one operand's row comes to for each multiprocessor.
    let row_bytes = 16.0 * problem.spans() as f32 / device.multiprocessors as f32;
    let read_bytes = row_bytes * problem.staged_slots as f32;
    let teams = layout.clusters * plan.teams;
    let turns = problem.shape.rows.div_ceil(teams) as f32;

    let in_flight = teams as f32 * read_bytes * (plan.stages as f32 - 0.5);
    let bytes = problem.shape.rows as f32 * (read_bytes + row_bytes);
    let memory =
        bytes / BYTES_PER_MICROSECOND * memory_slowdown(problem, placement, in_flight, turns);

    let fringe = 0.14 * f32::from(problem.framing != Framing::Aligned);
    let barrier = 0.3 * f32::from(plan.threads * plan.cluster > WARP_SIZE);
    let lone_turn = 0.25 + 0.09 * layout.steps as f32 + fringe + barrier;
    let threads = (plan.threads * plan.teams * plan.blocks_per_multiprocessor) as f32;
    let instructions = turns * lone_turn * (1.0 + threads / 300.0);

    let shares = 6.1 * layout.clusters as f32 * row_bytes / BYTES_PER_MICROSECOND;
    let merging = 0.31 * (plan.teams as f32).log2() + 0.14 * layout.steps as f32;
    match plan.stages {
        1 => memory + instructions + shares + merging,
        _ => memory.max(instructions) + shares + merging,
    }
}

fn memory_slowdown(problem: &Problem, placement: &Placement, in_flight: f32, turns: f32) -> f32 {
    let Placement { plan, layout, .. } = *placement;
    let excess =
        (in_flight / (BYTES_IN_FLIGHT + BYTES_FOR_EACH_BLOCK * plan.cluster as f32)).log2();
    let (crowding, starving) = (
        0.19 * excess * (turns / DRIFTING_TURNS).min(1.0),
        -0.26 * excess,
    );
    let neighbours = 0.008 * (plan.blocks_per_multiprocessor - 1) as f32;
    let misalignment = match problem.framing {
        Framing::Shifted if !layout.interleaved && problem.period > 1 => 0.55,
        Framing::Shifted if layout.boundary < SECTOR_BYTES => 0.15,
        _ => 0.0,
    };
    1.0 + crowding.max(starving) + neighbours + misalignment
}
