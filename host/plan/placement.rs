//! Checks a plan against a problem and a device, and works out the launch that it stands for.

use super::{Plan, Problem, SideWork, Task, problem::MAX_BLOCK_THREADS};
use crate::{Architecture, DeviceInfo, Norm, Schedule};
use gpu_kernels::{
    device::{MAX_PENDING_GROUPS, WARP_SIZE},
    entry::Grid,
    norm::{
        backward,
        column_sums::{Sums, rows_in_flight},
    },
    row::{BAND_ROWS, Layout, Totals, Unrolling},
};

pub const MAX_STAGES: u32 = MAX_PENDING_GROUPS + 1;
const MAX_RESIDENT_BLOCKS: u32 = 16;
const MAX_GRID_BLOCKS: u32 = i32::MAX as u32;
/// Shared memory is handed out in units of this many bytes.
const SHARED_GRANULE: u32 = 128;

#[derive(Clone, Copy)]
pub struct Placement {
    pub plan: Plan,
    pub layout: Layout,
    pub grid: Grid,
    /// Whether the main kernel does the problem's side work.
    pub fused: bool,
    /// The most blocks that a kernel of this operation may have.
    block_limit: u32,
    multiprocessors: u32,
}

impl Placement {
    /// The error says why the plan is not legal.
    pub fn new(problem: &Problem, plan: Plan, device: &DeviceInfo) -> Result<Self, &'static str> {
        check_team(plan, device)?;
        check_schedule(problem, plan)?;
        if keeps_sums(problem, plan) && plan.threads * plan.teams > problem.block_limit {
            return Err("its block has too many threads to keep the sums of ragged rows");
        }
        let block = [plan.threads, plan.teams];
        let steps = steps(problem, plan)?;
        let mut layout = Layout {
            shape: problem.shape,
            cluster: plan.cluster,
            clusters: 0,
            inverse_columns: 1.0 / problem.shape.columns as f32,
            steps,
            boundary: problem.boundary(plan.schedule),
            slots: slots(problem, plan, steps),
            stages: plan.stages.max(1),
            early_clusters: 0,
            signals_late: false,
            one_turn: false,
            on_chip: plan.stages > 0,
            interleaved: false,
            framing: problem.framing,
            unrolling: Unrolling::NONE,
        };

        let shared_bytes = u32::try_from(layout.shared_bytes(block))
            .ok()
            .filter(|bytes| *bytes <= device.shared_per_block)
            .ok_or("it needs more shared memory than a block can have")?;
        let (blocks_each, shared_bytes) = residency(problem, plan, shared_bytes, device)?;
        let resident = device.resident_clusters[plan.cluster as usize];
        // The GPU spreads blocks over all multiprocessors, so a margin allows one for each of the rest.
        let (block_limit, resident) = match problem.sm_margin {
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
            block_limit / plan.cluster
        };
        (layout.clusters, layout.interleaved) = share_out_rows(problem, plan, limit);
        layout.one_turn = layout.clusters * plan.teams >= problem.shape.rows;
        // Blocks that started early would wait on the multiprocessors that a margin leaves free.
        let dependent = plan.dependent_launch
            && device.architecture != Architecture::Sm80
            && problem.sm_margin == 0;
        layout.early_clusters = if dependent { resident } else { 0 };
        let blocks = layout.clusters * plan.cluster;
        Ok(Self {
            plan,
            layout,
            grid: Grid {
                blocks,
                block,
                cluster: plan.cluster,
                shared_bytes,
                dependent,
                waits_last: false,
            },
            fused: fuses(problem, plan) && problem.shape.rows > 0,
            block_limit,
            multiprocessors: device.multiprocessors,
        })
    }

    /// The grid of a kernel that runs before or after the main one, and loops if it has fewer
    /// blocks than it asks for.
    pub fn side_grid(&self, blocks: u32, block: [u32; 2], shared_bytes: u32) -> Grid {
        let dependent = self.grid.dependent;
        Grid {
            shared_bytes,
            dependent,
            ..Grid::new(blocks.min(self.block_limit), block)
        }
    }

    /// Strips as wide as still gives every multiprocessor one, and a thread for every few rows.
    /// The blocks that add up shares are small enough to fit beside a block of the backward, so
    /// that the kernel after them can start early.
    pub fn column_sums_grid(&self, problem: &Problem, sums: &Sums) -> Grid {
        let spans = sums.shape.columns.div_ceil(problem.lanes());
        let block_threads = if self.fused { 128 } else { MAX_BLOCK_THREADS };
        let across = spans
            .div_ceil(self.multiprocessors)
            .next_power_of_two()
            .clamp(2, WARP_SIZE * 2);
        let down = sums
            .shape
            .rows
            .div_ceil(rows_in_flight(sums.aligned))
            .next_power_of_two();
        let across = if self.fused { across } else { across.min(8) };
        let down = down.clamp(WARP_SIZE.div_ceil(across), block_threads / across);
        self.side_grid(
            spans.div_ceil(across),
            [across, down],
            Totals::<1>::bytes_alone(across * down),
        )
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
    let is_forward = matches!(problem.task, Task::Forward(_));
    let is_persistent = plan.schedule == Schedule::Persistent;
    if plan.schedule == Schedule::Auto || (plan.schedule == Schedule::Gather && !is_forward) {
        Err("this operation has no such schedule")
    } else if problem.schedule != Schedule::Auto && problem.schedule != plan.schedule {
        Err("it has another schedule than the operation asks for or needs")
    } else if plan.stages > if is_persistent { MAX_STAGES } else { 1 } {
        Err("a persistent plan has up to 4 stages, and any other up to 1")
    } else if keeps_sums(problem, plan) && !is_persistent {
        Err("only a persistent plan can keep the sums on chip")
    } else if is_forward
        && fuses(problem, plan)
        && (plan.schedule, plan.teams) != (Schedule::Tiled, BAND_ROWS)
    {
        Err("only a tiled plan with 32 teams can transpose without a second pass")
    } else {
        Ok(())
    }
}

/// Whether the main kernel does the side work. A looping plan has no room for it.
fn fuses(problem: &Problem, plan: Plan) -> bool {
    problem.side_work == SideWork::Fusable && !plan.second_pass && plan.stages > 0
}

fn keeps_sums(problem: &Problem, plan: Plan) -> bool {
    matches!(problem.task, Task::Backward(_)) && fuses(problem, plan)
}

/// The spans of each thread.
fn steps(problem: &Problem, plan: Plan) -> Result<u32, &'static str> {
    let needed = problem
        .spans(problem.boundary(plan.schedule))
        .div_ceil(plan.threads * plan.cluster);
    match needed as usize {
        ..=backward::STEPS if keeps_sums(problem, plan) => Ok(backward::STEPS as u32),
        _ if keeps_sums(problem, plan) => Err("its threads have too many columns to keep the sums"),
        1 => Ok(1),
        // The fastest entries take spans two or four at a time, and a spare one costs little.
        _ => Ok(needed.next_multiple_of(2)),
    }
}

/// The slots of shared memory that the kernel takes in each thread.
fn slots(problem: &Problem, plan: Plan, steps: u32) -> u32 {
    let kept =
        u32::from(problem.keeps_spans(plan.schedule) && plan.stages > 0) * problem.kept_slots;
    let sums = u32::from(keeps_sums(problem, plan)) * Totals::<{ backward::STEPS }>::SLOTS;
    let statistics = match problem.task {
        Task::Backward(Norm::Rms) => 1,
        Task::Backward(Norm::Layer) => 2,
        _ => 0,
    };
    let rows = steps.saturating_mul(plan.stages * problem.staged_slots + kept);
    rows.saturating_add(sums + statistics * plan.stages.max(1))
}

/// The blocks on a multiprocessor, and the shared memory to ask for. If the plan names a number,
/// that is padded until one more block would not fit.
fn residency(
    problem: &Problem,
    plan: Plan,
    shared_bytes: u32,
    device: &DeviceInfo,
) -> Result<(u32, u32), &'static str> {
    let reserved = DeviceInfo::SHARED_RESERVED_PER_BLOCK;
    let footprint = shared_bytes.next_multiple_of(SHARED_GRANULE) + reserved;
    // The registers of the entries that matter: a norm's backward has twice those of the others.
    let resident_threads = match problem.task {
        Task::Backward(_) if keeps_sums(problem, plan) => problem.block_limit,
        Task::Backward(_) => MAX_BLOCK_THREADS,
        _ => 2 * MAX_BLOCK_THREADS,
    };
    let by_threads = resident_threads / (plan.threads * plan.teams);
    let most = (device.shared_per_multiprocessor / footprint)
        .min(by_threads)
        .min(MAX_RESIDENT_BLOCKS);
    match plan.blocks_per_multiprocessor {
        0 => Ok((most, shared_bytes)),
        wanted if wanted <= most => {
            let crowding = device.shared_per_multiprocessor / (wanted + 1) + SHARED_GRANULE;
            Ok((wanted, shared_bytes.max(crowding - reserved)))
        }
        _ => Err("that many blocks do not fit on a multiprocessor"),
    }
}

/// The number of clusters, and whether their rows are interleaved.
fn share_out_rows(problem: &Problem, plan: Plan, limit: u32) -> (u32, bool) {
    let wanted = problem.shape.rows.div_ceil(plan.teams).max(1);
    // As few as take no more turns, so that none is left to run its last turn alone.
    let clusters = wanted.div_ceil(wanted.div_ceil(limit));
    let period = problem.period;
    let has_one_row = clusters >= problem.shape.rows;
    if period == 1 || period > limit || has_one_row || !problem.keeps_spans(plan.schedule) {
        return (clusters, false);
    }
    // Then all the rows of a block have the alignment that its spans were cut for.
    (
        clusters
            .next_multiple_of(period)
            .min(limit / period * period),
        true,
    )
}
