//! Plans that are spelt out, so that what a case reaches does not change when the defaults are tuned.

use super::{Case, Routes};
use rowfuse_device::WARP_SIZE;
use rowfuse_ops::{Plan, Schedule};
use rowfuse_rows::BAND_ROWS;
use rowfuse_runtime::{Architecture, Device, Result};
use std::fmt;

/// Small enough to fit where shared memory is scarce, and to hold several teams of narrow rows.
const BLOCK_THREADS: u32 = 128;
const MOST_TEAM_THREADS: u32 = 512;

/// Which plan to run, on whatever device. The schedule is the case's own, if it names one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlanChoice {
    Default,
    /// Gives each thread about this many 16-byte spans of a row. Sums down the columns
    /// have a pass of their own.
    Steps(u32),
    /// Sums down the columns while it has each row on chip, with about this many
    /// spans a thread.
    KeptSums(u32),
    /// A forward writes its transposed copy itself, with about this many spans a thread.
    Transposing(u32),
    /// The same as `Steps` with no stash, as for the smallest problems.
    InRegisters(u32),
    /// Keeps no row on chip, as for the widest rows.
    Looping,
    /// Spreads each row over this many blocks, as for wide rows.
    Cluster(u32),
    /// One of the autotuner's candidates. The index wraps around.
    Candidate(usize),
}

impl PlanChoice {
    pub(super) fn resolve(self, case: &Case, device: &Device) -> Result<Option<Plan>> {
        let (steps, cluster) = match self {
            Self::Default => return Ok(case.options.plan),
            Self::Candidate(index) => {
                let candidates = case.unplaced().candidates(device)?;
                return Ok(Some(candidates[index % candidates.len()]));
            }
            Self::Steps(steps) | Self::InRegisters(steps) | Self::KeptSums(steps) => (steps, 1),
            Self::Transposing(steps) => return transposing(case, device, steps).map(Some),
            Self::Looping => (2, 1),
            Self::Cluster(blocks) => (2, blocks),
        };
        let keeps_sums = case.kind.routes() == Routes::Summing
            && matches!(self, Self::KeptSums(_) | Self::Cluster(_));
        let schedule = match case.options.schedule {
            Schedule::Auto if keeps_sums => Schedule::Persistent,
            Schedule::Auto if case.needs_gather() => Schedule::Gather,
            Schedule::Auto => Schedule::Tiled,
            named => named,
        };
        // One to spare, so that a ragged row may start on a wider boundary.
        let spans = (case.columns * case.dtype.size()).div_ceil(16) as u32 + 1;
        let threads = match spans.div_ceil(steps * cluster) {
            few if few < WARP_SIZE && cluster == 1 => few.next_power_of_two(),
            many => many.next_multiple_of(WARP_SIZE).min(MOST_TEAM_THREADS),
        };
        let mut plan = spelt_out(case, device, schedule, threads, cluster)?;
        plan.stages = match schedule {
            _ if matches!(self, Self::Looping | Self::InRegisters(_)) => 0,
            Schedule::Persistent => steps.min(3),
            _ => 1,
        };
        plan.second_pass = !keeps_sums;
        Ok(Some(plan))
    }
}

/// A plan that keeps nothing of the default one.
fn spelt_out(
    case: &Case,
    device: &Device,
    schedule: Schedule,
    threads: u32,
    cluster: u32,
) -> Result<Plan> {
    let mut plan = case.unplaced().plan(device)?;
    (plan.schedule, plan.threads, plan.cluster) = (schedule, threads, cluster);
    (plan.teams, plan.stages) = ((BLOCK_THREADS / threads).max(1), 1);
    (
        plan.blocks_per_multiprocessor,
        plan.dependent_launch,
        plan.second_pass,
    ) = (0, true, false);
    Ok(plan)
}

/// A band of rows in each block, over a cluster where the device has them.
fn transposing(case: &Case, device: &Device, steps: u32) -> Result<Plan> {
    let cluster = if device.info().architecture == Architecture::Sm80 {
        1
    } else {
        2
    };
    let threads = (case.columns.div_ceil(8) as u32)
        .div_ceil(steps * cluster)
        .next_power_of_two()
        .clamp(cluster, 16);
    let mut plan = spelt_out(case, device, Schedule::Tiled, threads, cluster)?;
    plan.teams = BAND_ROWS;
    Ok(plan)
}

impl fmt::Display for PlanChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => write!(formatter, "default"),
            Self::Steps(steps) => write!(formatter, "steps-{steps}"),
            Self::Transposing(steps) => write!(formatter, "transposing-{steps}"),
            Self::KeptSums(2) => write!(formatter, "kept-sums"),
            Self::KeptSums(steps) => write!(formatter, "kept-sums-{steps}"),
            Self::InRegisters(steps) => write!(formatter, "in-registers-{steps}"),
            Self::Looping => write!(formatter, "looping"),
            Self::Cluster(blocks) => write!(formatter, "cluster-{blocks}"),
            Self::Candidate(index) => write!(formatter, "candidate-{index:03}"),
        }
    }
}
