//! Plans: how a problem is spread over the GPU. They change the speed, never the meaning.

mod candidates;
mod default;
mod early;
mod fallback;
mod latency;
mod memory;
mod placement;
mod problem;
mod profile;
mod recent;
mod recipe;
mod sharing;
mod streaming;
mod strips;
mod summing;
mod transposing;

pub(crate) use candidates::candidates;
use default::default_plan;
pub(crate) use fallback::in_smaller_clusters;
pub use placement::Placement;
use problem::MAX_BLOCK_THREADS;
pub use problem::Problem;
pub(crate) use profile::resident_threads;
pub use profile::{Keeps, Profile, SideWork, Work};
pub(crate) use recent::with_placement;
pub use strips::StripGrid;

use crate::{Schedule, product::TilePlan};
use serde::{Deserialize, Serialize};
use std::fmt;

/// How an operation's main kernel is launched. Get one from
/// [`Operation::plan`](crate::Operation::plan) and change it, or from the autotuner.
///
/// The threads that share a row are a *team*. A plan that does not suit the problem or the device
/// is refused with an error, unless it can run with one of these changes:
/// - fewer blocks on a multiprocessor;
/// - for rows that are not aligned, teams of eight threads in place of smaller ones;
/// - for those rows too, fewer stages, where the ends of the rows leave shared memory short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// Never `Auto`.
    pub schedule: Schedule,
    /// A team's threads in each block: a power of two, or a multiple of 32.
    pub threads: u32,
    /// The teams in a block.
    pub teams: u32,
    /// The blocks that each team spans.
    pub cluster: u32,
    /// The rows that a team keeps in shared memory. With 0, each pass reads the row again, unless
    /// an entry holds so few spans in registers.
    pub stages: u32,
    /// The most blocks that share a multiprocessor, up to 16. With 0, as many as fit.
    pub blocks_per_multiprocessor: u32,
    /// Starts the kernel, and its reads into L2, while the one before it is still running.
    pub dependent_launch: bool,
    /// Leaves sums down the columns, or a transposed copy, to a second kernel.
    pub second_pass: bool,
    /// The plan of a matrix product. The fields above follow from it, all but `dependent_launch`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tiles: Option<TilePlan>,
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(tiles) = self.tiles {
            let dependent = if self.dependent_launch {
                " dependent"
            } else {
                ""
            };
            return write!(formatter, "{tiles}{dependent}");
        }
        let schedule = format!("{:?}", self.schedule).to_lowercase();
        write!(formatter, "{schedule} {}x{}", self.teams, self.threads)?;
        if self.cluster > 1 {
            write!(formatter, " cluster={}", self.cluster)?;
        }
        match self.stages {
            0 => write!(formatter, " no-stash")?,
            1 => {}
            stages => write!(formatter, " stages={stages}")?,
        }
        if self.blocks_per_multiprocessor > 0 {
            write!(formatter, " blocks={}", self.blocks_per_multiprocessor)?;
        }
        let flags = [
            (self.dependent_launch, " dependent"),
            (self.second_pass, " second-pass"),
        ];
        let mut set = flags.into_iter().filter(|(on, _)| *on);
        set.try_for_each(|(_, name)| formatter.write_str(name))
    }
}
