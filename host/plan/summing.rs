//! Plans for a backward that keeps its sums down the columns.
//!
//! Its teams have only a few sizes, so no one recipe suits every width. All recipes are ranked by an
//! estimate of their time. Its constants are fitted to sweeps on an H100, in microseconds.

use super::{
    Placement, Plan, Problem,
    recipe::{CLUSTERS, Recipe},
    sharing::SECTOR_BYTES,
};
use crate::DeviceInfo;
use gpu_kernels::{device::WARP_SIZE, row::Framing};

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
    let recipes = CLUSTERS.into_iter().flat_map(move |cluster| {
        (2..=problem.most_steps).flat_map(move |steps| recipes(steps, cluster))
    });
    recipes.filter_map(|recipe| {
        let plan = recipe.plan(problem);
        let placement = Placement::exactly(problem, plan, device)?;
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
    let Placement { plan, layout, .. } = *placement;
    // What one operand's row comes to for each multiprocessor.
    let row_bytes = 16.0 * problem.spans() as f32 / device.multiprocessors as f32;
    let read_bytes = row_bytes * problem.staged_slots as f32;
    let teams = layout.clusters * plan.teams;
    let turns = problem.shape.rows.div_ceil(teams) as f32;
    let drift = (turns / DRIFTING_TURNS).min(1.0);

    let in_flight = teams as f32 * read_bytes * (plan.stages as f32 - 0.5);
    let bytes = problem.shape.rows as f32 * (read_bytes + row_bytes);
    let slowdown = memory_slowdown(problem, placement, in_flight, drift);
    // With only one row on its way, a block cannot make up for a slow turn.
    let memory =
        bytes / BYTES_PER_MICROSECOND * slowdown + 5.7 * drift * f32::from(plan.stages < 3);

    let turn = turn_time(problem, placement);
    let main = match plan.stages {
        1 => memory + turns * turn,
        // The two overlap, though not fully where they are alike.
        _ => (memory.powi(4) + (turns * turn).powi(4)).powf(0.25) + 0.82 * turn,
    };
    let shares = 11.0 * layout.clusters as f32 * row_bytes / BYTES_PER_MICROSECOND;
    let tree = 0.36 * (plan.teams as f32).log2() * f32::from(!layout.adds_by_column(plan.teams));
    main + problem.column_sums as f32 * (shares + tree)
}

/// The instructions of one turn.
fn turn_time(problem: &Problem, Placement { plan, layout, .. }: &Placement) -> f32 {
    let fringe = 0.2 * f32::from(problem.framing != Framing::Aligned);
    let barrier = 0.11 * f32::from(plan.threads * plan.cluster > WARP_SIZE);
    let threads = (plan.threads * plan.teams * plan.blocks_per_multiprocessor) as f32;
    (0.35 + 0.14 * layout.steps as f32 + fringe + barrier) * (1.0 + threads / 360.0)
}

fn memory_slowdown(problem: &Problem, placement: &Placement, in_flight: f32, drift: f32) -> f32 {
    let Placement { plan, layout, .. } = *placement;
    let excess =
        (in_flight / (BYTES_IN_FLIGHT + BYTES_FOR_EACH_BLOCK * plan.cluster as f32)).log2();
    let (crowding, starving) = (0.18 * excess, -0.16 * excess);
    // Large clusters that share multiprocessors wait for each other from the start.
    let each_neighbour = 0.031 * drift * drift + 0.044 * f32::from(plan.cluster > 2);
    let neighbours = each_neighbour * (plan.blocks_per_multiprocessor - 1) as f32;
    let misalignment = match problem.framing {
        Framing::Shifted if !placement.rows_line_up => 3.0,
        _ if layout.boundary < SECTOR_BYTES && problem.period_at(SECTOR_BYTES) > 1 => 0.12,
        _ => 0.0,
    };
    1.0 + crowding.max(starving) + neighbours + misalignment
}

#[cfg(test)]
mod tests {
    use crate::{
        Architecture, DType, DeviceInfo, Norm,
        ops::Kernels,
        plan::default_plan,
        raw::{Array, Matrix, NormBackward},
    };

    fn h100() -> DeviceInfo {
        DeviceInfo {
            name: "H100".into(),
            architecture: Architecture::Sm90,
            compute_capability: (9, 0),
            driver_version: None,
            multiprocessors: 132,
            memory_bytes: 80 << 30,
            l2_bytes: 50 << 20,
            shared_per_multiprocessor: 228 << 10,
            shared_per_block: 227 << 10,
            resident_clusters: [0, 132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7],
        }
    }

    /// The estimates of rival plans lie close together, so a small change of a constant can cost 15%.
    #[test]
    fn the_estimate_picks_plans_that_measured_well() {
        for (rows, columns, expected) in [
            (4096, 1024, "6x32 stages=3 blocks=1"),
            (8192, 2048, "6x64 cluster=2 stages=3 blocks=1"),
            (8192, 4096, "16x32 cluster=8 stages=2 blocks=1"),
            (16384, 4096, "16x32 cluster=8 stages=2 blocks=1"),
            (8192, 8192, "8x32 cluster=8 stages=2 blocks=1"),
            (256, 65536, "2x128 cluster=16 stages=3 blocks=1"),
            (465117, 129, "64x8 stages=2 blocks=1"),
            (1035, 17389, "1x384 cluster=2"),
        ] {
            let matrix = |slot: u64| Matrix::new(slot << 32, DType::Bf16, rows, columns);
            let rstd = Array::new(4 << 32, DType::F32, rows);
            let mut backward = NormBackward::new(Norm::Rms, matrix(1), matrix(2), rstd, matrix(3));
            backward.weight = Some(Array::new(5 << 32, DType::Bf16, columns));
            backward.dweight = Some(Array::new(6 << 32, DType::Bf16, columns));
            let plan = default_plan(&backward.problem().unwrap(), &h100()).to_string();
            assert!(plan.contains(expected), "{rows}x{columns}: {plan}");
        }
    }
}
