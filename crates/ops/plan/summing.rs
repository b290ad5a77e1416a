//! Plans for a kernel that keeps its sums down the columns.
//!
//! Its teams have only a few sizes, so no one recipe suits every width. All recipes are ranked by an
//! estimate of their time. Its constants are fitted to sweeps on an H100, in microseconds.

use super::{
    Placement, Plan, Problem, memory,
    recipe::{CLUSTERS, Recipe},
    sharing::SECTOR_BYTES,
};
use rowfuse_device::WARP_SIZE;
use rowfuse_rows::Framing;
use rowfuse_runtime::DeviceInfo;

/// A multiprocessor's share of the memory's bandwidth.
const BYTES_PER_MICROSECOND: f32 = 22_700.0;
/// What a multiprocessor should have on its way. With more, blocks drift apart, and the memory has
/// to serve them from all over. A cluster waits for its slowest block, and wants more for each.
const BYTES_IN_FLIGHT: f32 = 37_000.0;
const BYTES_FOR_EACH_BLOCK: f32 = 920.0;
/// The turns that it takes them to drift.
const DRIFTING_TURNS: f32 = 21.0;

/// The legal plans among the recipes, each with its estimate.
pub fn rated_plans(problem: &Problem, device: &DeviceInfo) -> impl Iterator<Item = (f32, Plan)> {
    // A ragged row needs a multiple of 8 or 16 clusters, which few sizes have. With two sums
    // for each column, the teams are too small to make up for that.
    let wants_more = problem.framing == Framing::Shifted
        && problem.spans() > 1024
        && problem.profile.column_sums() > 1;
    let more = [3, 6].into_iter().filter(move |_| wants_more);
    let recipes = CLUSTERS.into_iter().chain(more).flat_map(move |cluster| {
        (2..=4)
            .filter(|steps| problem.profile.summing_threads(*steps) > 0)
            .flat_map(move |steps| recipes(steps, cluster))
    });
    recipes.filter_map(|recipe| {
        let plan = recipe.plan(problem);
        let placement = Placement::exactly(problem, plan, device).filter(|it| it.fused)?;
        // Teams within a warp gain nothing from a cluster.
        let is_useful = plan.cluster == 1 || plan.threads >= WARP_SIZE;
        // A small team's accesses are short, and too many of them would end within a sector.
        let splits_sectors =
            plan.threads < 8 && problem.spans() > 8 && problem.period_at(SECTOR_BYTES) > 1;
        (is_useful && !splits_sectors).then(|| (estimate(problem, &placement, device), plan))
    })
}

fn recipes(steps: u32, cluster: u32) -> impl Iterator<Item = Recipe> {
    let blocks = [
        (1, 192),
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
    let Placement { plan, tiling, .. } = *placement;
    // What one operand's row comes to for each multiprocessor.
    let row_bytes = 16.0 * problem.spans() as f32 / device.multiprocessors as f32;
    let read_bytes = row_bytes * problem.staged_slots as f32;
    let teams = tiling.clusters * plan.teams;
    let turns = problem.shape.rows.div_ceil(teams) as f32;
    let drift = (turns / DRIFTING_TURNS).min(1.0);

    let in_flight = teams as f32 * read_bytes * (plan.stages as f32 - 0.5);
    let bytes = problem.shape.rows as f32 * (read_bytes + row_bytes);
    let in_flight = in_flight / memory::in_flight(1.0, device);
    let bandwidth = BYTES_PER_MICROSECOND * memory::speed(device);
    let slowdown = memory_slowdown(problem, placement, in_flight, drift);
    // With only one row on its way, a block cannot make up for a slow turn.
    let memory = bytes / bandwidth * slowdown + 5.7 * drift * f32::from(plan.stages < 3);

    let turn = turn_time(problem, placement);
    let main = match plan.stages {
        1 => memory + turns * turn,
        // The two overlap, though not fully where they are alike.
        _ => (memory.powi(4) + (turns * turn).powi(4)).powf(0.25) + 0.82 * turn,
    };
    let partials = 11.0 * tiling.clusters as f32 * row_bytes / BYTES_PER_MICROSECOND;
    // The fit has no such term for a lone block of many teams, however that adds.
    let tree = 0.36 * (plan.teams as f32).log2() * f32::from(plan.cluster > 1 || plan.teams < 4);
    main + problem.profile.column_sums() as f32 * (partials + tree)
}

/// The instructions of one turn.
fn turn_time(problem: &Problem, Placement { plan, tiling, .. }: &Placement) -> f32 {
    let fringe = 0.2 * f32::from(problem.framing != Framing::Aligned);
    let barrier = 0.11 * f32::from(plan.threads * plan.cluster > WARP_SIZE);
    let sections = 0.1 * f32::from(problem.sections > 1 && plan.cluster > 1);
    let threads = (plan.threads * plan.teams * plan.blocks_per_multiprocessor) as f32;
    (0.35 + 0.14 * tiling.steps as f32 + fringe + barrier + sections) * (1.0 + threads / 360.0)
}

fn memory_slowdown(problem: &Problem, placement: &Placement, in_flight: f32, drift: f32) -> f32 {
    let Placement { plan, tiling, .. } = *placement;
    let excess =
        (in_flight / (BYTES_IN_FLIGHT + BYTES_FOR_EACH_BLOCK * plan.cluster as f32)).log2();
    let (crowding, starving) = (0.18 * excess, -0.16 * excess);
    // Large clusters that share multiprocessors wait for each other from the start.
    let each_neighbour = 0.031 * drift * drift + 0.044 * f32::from(plan.cluster > 2);
    let neighbours = each_neighbour * (plan.blocks_per_multiprocessor - 1) as f32;
    let misalignment = match problem.framing {
        Framing::Shifted if !placement.rows_line_up => 3.0,
        _ if tiling.boundary < SECTOR_BYTES && problem.period_at(SECTOR_BYTES) > 1 => 0.12,
        _ => 0.0,
    };
    1.0 + crowding.max(starving) + neighbours + misalignment
}
