//! A plan in terms that do not depend on the width of the rows.

use super::{Plan, Problem, SideWork, problem::MAX_BLOCK_THREADS};
use crate::Schedule;
use rowfuse_device::WARP_SIZE;
use rowfuse_rows::BAND_ROWS;

pub const CLUSTERS: [u32; 5] = [1, 2, 4, 8, 16];
/// Clusters of 16 fill only 112 of an H100's 132 multiprocessors.
pub const USUAL_CLUSTER: u32 = 8;

/// The legal size of a team that is nearest above `wanted`, or else the largest.
pub fn team_threads(wanted: u32) -> u32 {
    match wanted {
        ..WARP_SIZE => wanted.next_power_of_two(),
        _ => wanted.next_multiple_of(WARP_SIZE).min(MAX_BLOCK_THREADS),
    }
}

#[derive(Clone, Copy)]
pub struct Recipe {
    pub schedule: Schedule,
    /// The spans that each thread should have. It gets more if its block cannot grow.
    pub steps: u32,
    /// A block takes as many teams as fit in this many threads, and at least one.
    pub block_threads: u32,
    pub cluster: u32,
    pub stages: u32,
    pub blocks_per_multiprocessor: u32,
    pub second_pass: bool,
}

impl Recipe {
    /// A team for each row, and any side work in a second pass.
    pub fn one_turn(schedule: Schedule, steps: u32, cluster: u32) -> Self {
        Self {
            schedule,
            steps,
            block_threads: 128,
            cluster,
            stages: 1,
            blocks_per_multiprocessor: 0,
            second_pass: true,
        }
    }

    /// One block on each multiprocessor, fetching two rows ahead.
    pub fn persistent(steps: u32, cluster: u32) -> Self {
        Self {
            block_threads: MAX_BLOCK_THREADS,
            stages: 3,
            blocks_per_multiprocessor: 1,
            ..Self::one_turn(Schedule::Persistent, steps, cluster)
        }
    }

    /// A kernel whose blocks each hold a band of rows, with `threads` on each row.
    pub fn transposing(problem: &Problem, threads: u32, cluster: u32) -> Self {
        let steps = problem.spans().div_ceil(threads * cluster);
        Self {
            block_threads: threads * BAND_ROWS,
            second_pass: false,
            ..Self::one_turn(Schedule::Tiled, steps, cluster)
        }
    }

    pub fn plan(self, problem: &Problem) -> Plan {
        let spans = problem.roomy_spans(self.schedule);
        let threads =
            team_threads(spans.div_ceil(self.steps * self.cluster)).max(problem.least_threads());
        Plan {
            schedule: self.schedule,
            threads,
            teams: (self.block_threads / threads).max(1),
            cluster: self.cluster,
            stages: self.stages,
            blocks_per_multiprocessor: self.blocks_per_multiprocessor,
            dependent_launch: true,
            second_pass: self.second_pass && problem.profile.side_work != SideWork::None,
            tiles: None,
        }
    }
}
