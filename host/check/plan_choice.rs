//! Plans that are spelt out, so that what a case reaches does not change when the defaults are tuned.

use super::{Call, Case, Kind};
use crate::{Architecture, Device, Plan, Result, Schedule};
use gpu_kernels::{device::WARP_SIZE, row::BAND_ROWS};
use std::fmt;

/// Small enough to fit where shared memory is scarce, and to hold several teams of narrow rows.
const BLOCK_THREADS: u32 = 128;
const MOST_TEAM_THREADS: u32 = 512;

/// Which plan to run, on whatever device. The schedule is the case's own, if it names one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlanChoice {
    Default,
    /// Gives each thread about this many 16-byte spans of a row. A norm's backward sums down the
    /// columns in a pass of its own.
    Steps(u32),
    /// A norm's backward sums down the columns while it has each row on chip, with about this many
    /// spans a thread.
    KeptSums(u32),
    /// A forward writes its transposed copy itself, with about this many spans a thread.
    Transposing(u32),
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
                let candidates = Call::unplaced(case).candidates(device)?;
                return Ok(Some(candidates[index % candidates.len()]));
            }
            Self::Steps(steps) | Self::KeptSums(steps) => (steps, 1),
            Self::Transposing(steps) => return Ok(Some(transposing(case, device, steps))),
            Self::Looping => (2, 1),
            Self::Cluster(blocks) => (2, blocks),
        };
        let keeps_sums = matches!(case.kind, Kind::Backward(_))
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
        Ok(Some(Plan {
            schedule,
            threads,
            teams: (BLOCK_THREADS / threads).max(1),
            cluster,
            stages: match schedule {
                _ if self == Self::Looping => 0,
                Schedule::Persistent => steps.min(3),
                _ => 1,
            },
            blocks_per_multiprocessor: 0,
            dependent_launch: true,
            second_pass: !keeps_sums,
        }))
    }
}

/// A band of rows in each block, over a cluster where the device has them.
fn transposing(case: &Case, device: &Device, steps: u32) -> Plan {
    let cluster = if device.info().architecture == Architecture::Sm80 {
        1
    } else {
        2
    };
    let threads = (case.columns.div_ceil(8) as u32)
        .div_ceil(steps * cluster)
        .next_power_of_two()
        .clamp(cluster, 16);
    Plan {
        schedule: Schedule::Tiled,
        threads,
        teams: BAND_ROWS,
        cluster,
        stages: 1,
        blocks_per_multiprocessor: 0,
        dependent_launch: true,
        second_pass: false,
    }
}

impl fmt::Display for PlanChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => write!(formatter, "default"),
            Self::Steps(steps) => write!(formatter, "steps-{steps}"),
            Self::Transposing(steps) => write!(formatter, "transposing-{steps}"),
            Self::KeptSums(2) => write!(formatter, "kept-sums"),
            Self::KeptSums(steps) => write!(formatter, "kept-sums-{steps}"),
            Self::Looping => write!(formatter, "looping"),
            Self::Cluster(blocks) => write!(formatter, "cluster-{blocks}"),
            Self::Candidate(index) => write!(formatter, "candidate-{index:03}"),
        }
    }
}
