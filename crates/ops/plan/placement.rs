//! Checks a plan against a problem and a device, and works out the launch that it stands for.

use super::{
    MAX_BLOCK_THREADS, Plan, Problem, SideWork, StripGrid, Work, early, latency, profile,
    recipe::USUAL_CLUSTER, sharing,
};
use crate::Schedule;
use rowfuse_device::{WARP_SIZE, copy::MAX_PENDING_GROUPS};
use rowfuse_rows::{BAND_ROWS, FRINGE_THREADS, Framing, MAX_BATCH, NARROW_STEPS, TilingPlan};
use rowfuse_runtime::{Architecture, DeviceInfo, Grid};

pub const MAX_STAGES: u32 = MAX_PENDING_GROUPS + 1;
const MAX_RESIDENT_BLOCKS: u32 = 16;
/// With up to this many, a small block can sum a strip of columns in about the time of a row.
const FEW_ROWS: u32 = 1024;
const MAX_GRID_BLOCKS: u32 = i32::MAX as u32;
const MAX_GRID_HEIGHT: u32 = u16::MAX as u32;
/// Shared memory is handed out in units of this many bytes.
const SHARED_GRANULE: u32 = 128;

/// A plan worked out for a problem and a device.
#[derive(Clone, Copy)]
pub struct Placement {
    pub plan: Plan,
    pub tiling: TilingPlan,
    pub grid: Grid,
    /// Whether kept spans are aligned in all the rows that they serve.
    pub rows_line_up: bool,
    /// Whether the main kernel does the problem's side work.
    pub fused: bool,
    /// The sums down the columns, in a kernel of their own.
    pub sums_alone: StripGrid,
    /// The same over all rows, whatever the sections and the plan.
    pub sums_of_all: StripGrid,
    /// The same in further blocks of the main kernel, if that is small and does not keep them.
    pub sums_beside: Option<StripGrid>,
    /// The most blocks that a kernel of this operation may have.
    grid_limit: u32,
    side_cluster: u32,
}

impl Placement {
    /// For a plan that is legal as it stands.
    pub(super) fn exactly(problem: &Problem, plan: Plan, device: &DeviceInfo) -> Option<Self> {
        Self::new(problem, plan, device)
            .ok()
            .filter(|placement| placement.plan == plan)
    }

    /// It adjusts the plan in the ways that [`Plan`] lists. The error says why it is not legal.
    pub(super) fn new(
        problem: &Problem,
        plan: Plan,
        device: &DeviceInfo,
    ) -> Result<Self, &'static str> {
        if plan.tiles.is_some() {
            return Err("it is that of a matrix product");
        }
        // With nothing to sum, the summing entries are still the fastest, but no plan is refused for them.
        if let SideWork::ColumnSums { count: 0, threads } = problem.profile.side_work {
            let with = |side_work| {
                let mut problem = *problem;
                problem.profile.side_work = side_work;
                Self::new(&problem, plan, device)
            };
            let as_if_summing = with(SideWork::ColumnSums { count: 1, threads });
            return as_if_summing.or_else(|_| with(SideWork::None));
        }
        check_team(plan, device)?;
        check_schedule(problem, plan)?;
        let mut plan = widened(plan, problem.least_threads());
        let block = [plan.threads, plan.teams];
        let steps = steps(problem, plan)?;
        let resident_threads = resident_threads(problem, plan, steps);
        if plan.threads * plan.teams > resident_threads {
            return Err("its block has too many threads to keep the sums");
        }
        let mut tiling = TilingPlan {
            shape: problem.shape,
            threads: plan.threads,
            cluster: plan.cluster,
            clusters: 0,
            inverse_columns: 1.0 / problem.shape.columns as f32,
            steps,
            boundary: 0,
            slots: slots(problem, plan, steps, problem.framing),
            stage_slots: stage_slots(problem, plan, steps, problem.framing),
            stages: plan.stages.max(1),
            early_clusters: 0,
            early_turns: 1,
            rows_ahead: 0,
            one_turn: false,
            on_chip: plan.stages > 0,
            interleaved: false,
            framing: problem.framing,
            in_step: false,
        };

        let fits =
            |tiling: TilingPlan| tiling.shared_bytes(block) <= device.shared_per_block().into();
        if !fits(tiling) {
            let slots = slots(problem, plan, steps, Framing::Aligned);
            return match fits(TilingPlan { slots, ..tiling }) {
                true => Self::new(
                    problem,
                    Plan {
                        stages: plan.stages - 1,
                        ..plan
                    },
                    device,
                ),
                false => Err("it needs more shared memory than a block can have"),
            };
        }
        let shared_bytes = tiling.shared_bytes(block) as u32;
        let (blocks_each, shared_bytes) = residency(plan, resident_threads, shared_bytes, device)?;
        plan.blocks_per_multiprocessor = plan.blocks_per_multiprocessor.min(blocks_each);
        let resident = device.resident_clusters[plan.cluster as usize];
        // The GPU spreads blocks over all multiprocessors, so a margin allows one for each of the rest.
        let (grid_limit, resident) = match problem.sm_margin {
            0 => (MAX_GRID_BLOCKS, resident * blocks_each),
            margin => {
                let usable = device.multiprocessors - margin;
                (usable, resident.min(usable / plan.cluster))
            }
        };
        if resident == 0 {
            return Err("its cluster does not fit on the device");
        }

        let is_persistent = plan.schedule == Schedule::Persistent || problem.sm_margin > 0;
        let limit = if is_persistent {
            resident
        } else {
            grid_limit / plan.cluster
        };
        tiling.boundary = sharing::boundary(problem, plan, &tiling, limit);
        let rows_line_up = sharing::share_out_rows(problem, plan, limit, &mut tiling);
        if problem.sections > 1 && fuses(problem, plan) {
            tiling.clusters = sharing::among_sections(problem, plan, limit);
            if tiling.clusters > grid_limit / plan.cluster {
                return Err("it has too few blocks to keep the sums of each section");
            }
        }
        tiling.in_step = rows_line_up && problem.in_step;
        tiling.one_turn = tiling.clusters * plan.teams >= problem.shape.rows;
        // Blocks that started early would wait on the multiprocessors that a margin leaves free.
        let dependent = plan.dependent_launch
            && device.architecture != Architecture::Sm80
            && problem.sm_margin == 0;
        if dependent {
            tiling.early_clusters = early::clusters(problem, plan, &tiling, resident, device);
            tiling.early_turns = early::turns(problem, plan, &tiling, device);
            tiling.rows_ahead = early::rows_ahead(problem, &tiling, resident, device);
        }
        let grid = Grid::new(tiling.clusters * plan.cluster, block)
            .with_cluster(plan.cluster)
            .with_shared_bytes(shared_bytes)
            .with_dependent(dependent);
        let fused = fuses(problem, plan) && problem.shape.rows > 0;
        let mut placement = Self {
            plan,
            tiling,
            grid,
            rows_line_up,
            fused,
            sums_alone: StripGrid::none(grid),
            sums_of_all: StripGrid::none(grid),
            sums_beside: None,
            grid_limit,
            side_cluster: match device.resident_clusters[USUAL_CLUSTER as usize] {
                1.. if grid_limit >= USUAL_CLUSTER => USUAL_CLUSTER,
                _ => 1,
            },
        };
        let whole = Problem {
            sections: 1,
            ..*problem
        };
        let side_grid = |blocks, block, bytes| placement.side_grid(blocks, block, bytes);
        placement.sums_of_all = StripGrid::over_rows(&whole, device, side_grid);
        if let SideWork::ColumnSums { .. } = problem.profile.side_work {
            let side_grid = |blocks, block, bytes| placement.side_grid(blocks, block, bytes);
            placement.sums_alone = match fused {
                true => StripGrid::over_partials(problem, tiling.clusters, device, side_grid),
                false => StripGrid::over_rows(problem, device, side_grid),
            };
            let blocks = &mut placement.sums_alone.grid.blocks;
            blocks.y = (grid_limit / blocks.x)
                .min(problem.sections)
                .min(MAX_GRID_HEIGHT);
            let is_small =
                latency::is_bound(problem, device) && (1..=FEW_ROWS).contains(&problem.shape.rows);
            let has_room = is_small && !fused && tiling.one_turn;
            placement.sums_beside = Some(StripGrid::beside(problem, grid))
                .filter(|strips| has_room && strips.grid.blocks.x <= grid_limit);
        }
        Ok(placement)
    }

    /// The grid of a kernel that runs before or after the main one, and loops if it has fewer
    /// blocks than it asks for.
    pub fn side_grid(&self, blocks: u32, block: [u32; 2], shared_bytes: u32) -> Grid {
        Grid::new(blocks.min(self.grid_limit), block)
            .with_shared_bytes(shared_bytes)
            .with_dependent(self.grid.dependent)
    }

    /// The most blocks that such a kernel may have in one cluster.
    pub fn side_cluster(&self) -> u32 {
        self.side_cluster
    }
}

fn check_team(plan: Plan, device: &DeviceInfo) -> Result<(), &'static str> {
    let block_threads = plan.threads.saturating_mul(plan.teams);
    let spans_warps = plan.threads.is_multiple_of(WARP_SIZE);
    if !(1..=MAX_BLOCK_THREADS).contains(&block_threads) || !block_threads.is_multiple_of(WARP_SIZE)
    {
        Err("a block must have a multiple of 32 threads, up to 512")
    } else if !spans_warps && !plan.threads.is_power_of_two() {
        Err("a team's threads must be a power of two, or a multiple of 32")
    } else if plan.cluster == 0 || plan.cluster as usize >= device.resident_clusters.len() {
        Err("a cluster must have from 1 to 16 blocks")
    } else if plan.cluster > plan.threads {
        Err("a team must have a thread for each block of its cluster")
    } else {
        Ok(())
    }
}

fn check_schedule(problem: &Problem, plan: Plan) -> Result<(), &'static str> {
    let is_persistent = plan.schedule == Schedule::Persistent;
    if plan.schedule == Schedule::Auto
        || (plan.schedule == Schedule::Gather && !problem.profile.can_gather)
    {
        Err("this operation has no such schedule")
    } else if problem.schedule != Schedule::Auto && problem.schedule != plan.schedule {
        Err("it has another schedule than the operation asks for or needs")
    } else if plan.stages > if is_persistent { MAX_STAGES } else { 1 } {
        Err("a persistent plan has up to 4 stages, and any other up to 1")
    } else if keeps_sums(problem, plan) && !is_persistent {
        Err("only a persistent plan can keep the sums on chip")
    } else if problem.profile.can_transpose()
        && fuses(problem, plan)
        && (plan.schedule, plan.teams) != (Schedule::Tiled, BAND_ROWS)
    {
        Err("only a tiled plan with 32 teams can transpose without a second pass")
    } else {
        Ok(())
    }
}

/// The same block, in teams of at least `threads`.
fn widened(plan: Plan, threads: u32) -> Plan {
    let threads = plan.threads.max(threads);
    Plan {
        threads,
        teams: plan.teams * plan.threads / threads,
        ..plan
    }
}

/// Whether the main kernel does the side work. A looping plan has no room for it.
pub(super) fn fuses(problem: &Problem, plan: Plan) -> bool {
    let is_fusable = problem.profile.can_transpose() || problem.profile.column_sums() > 0;
    is_fusable && !plan.second_pass && plan.stages > 0
}

pub(super) fn keeps_sums(problem: &Problem, plan: Plan) -> bool {
    problem.profile.column_sums() > 0 && fuses(problem, plan)
}

/// The spans of each thread.
fn steps(problem: &Problem, plan: Plan) -> Result<u32, &'static str> {
    let needed = problem.spans().div_ceil(plan.threads * plan.cluster);
    let is_narrow = problem.profile.has_narrow_entry
        && problem.in_step
        && (plan.threads, plan.cluster) == (FRINGE_THREADS, 1);
    match needed {
        _ if keeps_sums(problem, plan) && problem.profile.summing_threads(needed.max(2)) > 0 => {
            Ok(needed.max(2))
        }
        _ if keeps_sums(problem, plan) => Err("its threads have too many columns to keep the sums"),
        ..=2 if problem.profile.pairs_spans => Ok(2),
        // Loads from device memory overlap only within a batch.
        _ if problem.profile.is_single_pass && plan.stages == 0 => {
            Ok(needed.next_multiple_of(MAX_BATCH as u32))
        }
        5.. if problem.profile.work == Work::Exponential && problem.framing == Framing::Aligned => {
            Ok(needed.next_multiple_of(MAX_BATCH as u32))
        }
        1 => Ok(1),
        3 | 9
            if problem.profile.batch(needed) == 3
                && (plan.schedule, plan.stages) == (Schedule::Tiled, 1) =>
        {
            Ok(needed)
        }
        // The entry for narrow rows takes one at a time. Saving half of them is worth the spare span.
        2 if is_narrow
            && problem.framing == Framing::Shifted
            && problem.spans() - 1 == FRINGE_THREADS =>
        {
            Ok(1)
        }
        ..=NARROW_STEPS if is_narrow => Ok(needed),
        // The fastest entries take spans two or four at a time, and a spare one costs little.
        _ => Ok(needed.next_multiple_of(2)),
    }
}

/// The slots of shared memory that the kernel takes in each thread.
fn slots(problem: &Problem, plan: Plan, steps: u32, framing: Framing) -> u32 {
    let keeps = problem.keeps_spans(plan.schedule) && plan.stages > 0;
    let kept = u32::from(keeps) * problem.kept_slots * framing.with_fringe(steps);
    let staged = stage_slots(problem, plan, steps, framing).saturating_mul(plan.stages.max(1));
    staged.saturating_add(kept)
}

/// Those of one stage.
fn stage_slots(problem: &Problem, plan: Plan, steps: u32, framing: Framing) -> u32 {
    let scalars = problem.profile.staged_scalars;
    let each = problem.staged_slots + problem.cached_slots;
    u32::from(plan.stages > 0) * each * framing.with_fringe(steps) + scalars
}

/// The threads that a multiprocessor has registers for, in the entries that matter.
fn resident_threads(problem: &Problem, plan: Plan, steps: u32) -> u32 {
    match keeps_sums(problem, plan) {
        true => problem.profile.summing_threads(steps),
        false => profile::resident_threads(problem.profile.registers),
    }
}

/// The blocks on a multiprocessor, and the shared memory to ask for. If the plan names a number,
/// that is padded until one more block would not fit.
fn residency(
    plan: Plan,
    resident_threads: u32,
    shared_bytes: u32,
    device: &DeviceInfo,
) -> Result<(u32, u32), &'static str> {
    let reserved = DeviceInfo::SHARED_RESERVED_PER_BLOCK;
    let footprint = shared_bytes.next_multiple_of(SHARED_GRANULE) + reserved;
    let by_threads = resident_threads / (plan.threads * plan.teams);
    let most = (device.shared_per_multiprocessor / footprint)
        .min(by_threads)
        .min(MAX_RESIDENT_BLOCKS);
    match plan.blocks_per_multiprocessor {
        0 => Ok((most, shared_bytes)),
        wanted @ ..=MAX_RESIDENT_BLOCKS => {
            let wanted = wanted.min(most);
            let crowding = device.shared_per_multiprocessor / (wanted + 1) + SHARED_GRANULE;
            Ok((wanted, shared_bytes.max(crowding - reserved)))
        }
        _ => Err("that many blocks do not fit on a multiprocessor"),
    }
}
