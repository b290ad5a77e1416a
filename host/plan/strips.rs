//! How a backward's sums down the columns are shared out.

use super::{MAX_BLOCK_THREADS, Problem};
use crate::DeviceInfo;
use gpu_kernels::{
    device::WARP_SIZE,
    entry::Grid,
    norm::column_sums::{ROWS_IN_FLIGHT, SCATTERED_LANES},
    row::{Framing, Totals},
};

/// Small enough to fit beside a block of the backward, so that the kernel after can start early.
const SHARES_BLOCK_THREADS: u32 = 128;

#[derive(Clone, Copy)]
pub struct Strips {
    /// The spans in a strip.
    pub across: u32,
    /// The blocks that sum. They loop if there are more strips.
    pub blocks: u32,
    /// The launch that has those blocks.
    pub grid: Grid,
}

impl Strips {
    /// A launch of the main kernel that has none.
    pub fn none(grid: Grid) -> Self {
        Self {
            across: WARP_SIZE,
            blocks: 0,
            grid,
        }
    }

    /// In a launch of their own, over the rows of x or else over this many `shares`: strips as wide
    /// as still gives every multiprocessor one, and a thread for every few rows.
    pub(super) fn alone(
        problem: &Problem,
        shares: Option<u32>,
        device: &DeviceInfo,
        grid: impl Fn(u32, [u32; 2], u32) -> Grid,
    ) -> Self {
        let (rows, most_threads, widest) = match shares {
            Some(shares) => (shares, SHARES_BLOCK_THREADS, 64),
            None => (problem.shape.rows, MAX_BLOCK_THREADS, 16),
        };
        let spans = spans(problem);
        let across = spans
            .div_ceil(device.multiprocessors)
            .next_power_of_two()
            .clamp(2, widest);
        let down = rows
            .div_ceil(ROWS_IN_FLIGHT)
            .next_power_of_two()
            .min(most_threads);
        let threads = (across * down).clamp(WARP_SIZE, most_threads);
        let grid = grid(
            spans.div_ceil(across),
            [threads, 1],
            Totals::bytes_alone(threads),
        );
        Self {
            across,
            blocks: grid.blocks,
            grid,
        }
    }

    /// As further blocks of the `main` kernel: strips as wide as lets a thread ask for all its rows
    /// at once.
    pub(super) fn beside(problem: &Problem, main: Grid) -> Self {
        let threads = main.block[0] * main.block[1];
        let down = problem.shape.rows.div_ceil(ROWS_IN_FLIGHT).max(1);
        let across = 1 << (threads / down).clamp(2, WARP_SIZE).ilog2();
        let blocks = spans(problem)
            .div_ceil(across)
            .next_multiple_of(main.cluster);
        let grid = Grid {
            blocks: main.blocks.saturating_add(blocks),
            shared_bytes: main.shared_bytes.max(Totals::bytes_alone(threads)),
            ..main
        };
        Self {
            across,
            blocks,
            grid,
        }
    }
}

fn spans(problem: &Problem) -> u32 {
    problem.shape.columns.div_ceil(match problem.framing {
        Framing::Aligned => problem.lanes(),
        _ => SCATTERED_LANES as u32,
    })
}
