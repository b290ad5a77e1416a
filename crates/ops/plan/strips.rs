//! How the sums down the columns are shared out.

use super::{MAX_BLOCK_THREADS, Problem};
use rowfuse_device::WARP_SIZE;
use rowfuse_rows::{Framing, Strips};
use rowfuse_runtime::DeviceInfo;
use rowfuse_runtime::Grid;

/// Small enough to fit beside a block of the main kernel, so that the kernel after can start early.
const PARTIALS_BLOCK_THREADS: u32 = 128;

#[derive(Clone, Copy)]
pub struct StripGrid {
    /// The spans in a strip.
    pub across: u32,
    /// The blocks that sum. They loop if there are more strips.
    pub blocks: u32,
    /// The launch that has those blocks.
    pub grid: Grid,
}

impl StripGrid {
    /// A launch of the main kernel that has none.
    pub fn none(grid: Grid) -> Self {
        Self {
            across: WARP_SIZE,
            blocks: 0,
            grid,
        }
    }

    /// In a launch of their own, over the rows of the inputs: strips as wide as still gives every
    /// multiprocessor one, and a thread for every few rows.
    pub(super) fn over_rows(
        problem: &Problem,
        device: &DeviceInfo,
        grid: impl Fn(u32, [u32; 2], u32) -> Grid,
    ) -> Self {
        let spans = spans(problem);
        let across = (spans.saturating_mul(problem.sections))
            .div_ceil(device.multiprocessors)
            .next_power_of_two()
            .clamp(2, 16);
        let threads = (across * down(problem.shape.rows / problem.sections))
            .clamp(WARP_SIZE, MAX_BLOCK_THREADS);
        Self::alone(across, spans.div_ceil(across), threads, grid)
    }

    /// The same over rows of partial sums, with blocks for each sum. The strips are narrower if a thread
    /// would otherwise wait for memory many times, but take at least 64 bytes of a row.
    pub(super) fn over_partials(
        problem: &Problem,
        partials: u32,
        device: &DeviceInfo,
        grid: impl Fn(u32, [u32; 2], u32) -> Grid,
    ) -> Self {
        let (spans, down) = (
            problem.shape.columns.div_ceil(problem.lanes()),
            down(partials / problem.sections),
        );
        let widest = (2 * PARTIALS_BLOCK_THREADS / down).clamp(4, 64);
        let across = (spans.saturating_mul(problem.sections))
            .div_ceil(device.multiprocessors)
            .next_power_of_two()
            .clamp(4, widest);
        let threads = (across * down).clamp(WARP_SIZE, PARTIALS_BLOCK_THREADS);
        let lanes = match problem.framing {
            Framing::Aligned => problem.lanes(),
            _ => Strips::PARTIAL_LANES as u32,
        };
        let across = (across * problem.lanes() / lanes).min(threads);
        Self::alone(
            across,
            problem.profile.column_sums() * problem.shape.columns.div_ceil(across * lanes),
            threads,
            grid,
        )
    }

    fn alone(
        across: u32,
        blocks: u32,
        threads: u32,
        grid: impl Fn(u32, [u32; 2], u32) -> Grid,
    ) -> Self {
        let grid = grid(blocks, [threads, 1], Strips::shared_bytes(threads));
        Self {
            across,
            blocks: grid.blocks.x,
            grid,
        }
    }

    /// As further blocks of the `main` kernel: strips as wide as lets a thread ask for all its rows
    /// at once.
    pub(super) fn beside(problem: &Problem, main: Grid) -> Self {
        let threads = main.threads.count() as u32;
        let down = problem.shape.rows.div_ceil(Strips::ROWS_IN_FLIGHT).max(1);
        let across = 1 << (threads / down).clamp(2, WARP_SIZE).ilog2();
        let blocks = spans(problem)
            .div_ceil(across)
            .next_multiple_of(main.cluster);
        let mut grid = main.with_shared_bytes(main.shared_bytes.max(Strips::shared_bytes(threads)));
        grid.blocks.x = main.blocks.x.saturating_add(blocks);
        Self {
            across,
            blocks,
            grid,
        }
    }
}

/// The threads that would ask for all these rows at once, if a block has that many.
fn down(rows: u32) -> u32 {
    rows.div_ceil(Strips::ROWS_IN_FLIGHT)
        .min(MAX_BLOCK_THREADS)
        .next_power_of_two()
}

fn spans(problem: &Problem) -> u32 {
    problem.shape.columns.div_ceil(match problem.framing {
        Framing::Aligned => problem.lanes(),
        _ => Strips::SCATTERED_LANES as u32,
    })
}
