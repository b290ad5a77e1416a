//! What the host tells a kernel about its rows, and about how they are shared out.

use super::{Domain, Shape, span::Fit};
use crate::{Precision, reduce};
use rowfuse_device::WARP_SIZE;

/// The size of a cache line, and of one row of the banks of shared memory.
pub const LINE_BYTES: u32 = 128;
/// The size of a slot of shared memory, which holds one packet.
pub(super) const SLOT_BYTES: u32 = 16;
/// From one slot of a thread to its next. A warp's slots lie side by side, which spreads them over
/// the banks.
pub(super) const SLOT_STEP: u32 = WARP_SIZE * SLOT_BYTES;

/// The most packed spans that a thread has in a narrow row.
pub const NARROW_STEPS: u32 = 3;

/// How far a thread moves its slot down if it uses only `words` of it. The warp's words then have
/// no gaps, and so are in different banks.
pub(super) fn closing_up(words: u32) -> u32 {
    reduce::thread_in_block() % WARP_SIZE * (SLOT_BYTES - 4 * words)
}

/// How a row is cut into spans.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Framing {
    /// Every row of every operand is a whole number of aligned spans, so nothing is checked.
    Aligned,
    /// Packed spans lie at aligned addresses of the leading operand, and are one fewer than would
    /// fit from column 0. So a team always has a span to spare, and the packets of an aligned
    /// vector that a span straddles are whole.
    Shifted,
    /// They start at column 0 wherever the row lies, which fixes the order of the sums.
    Fixed,
}

impl Framing {
    /// The spans of a thread that has `steps` packed ones.
    pub fn with_fringe(self, steps: u32) -> u32 {
        steps + u32::from(self != Self::Aligned)
    }
}

/// The block's x is a team's threads, and its y is the teams.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct TilingPlan {
    pub shape: Shape,
    /// `1 / columns`.
    pub inverse_columns: f32,
    /// A team's threads in each block: the block's x.
    pub threads: u32,
    /// The blocks that a team spans. Each takes a stretch of the row.
    pub cluster: u32,
    /// The clusters in the grid.
    pub clusters: u32,
    /// The packed spans that a thread has in a row. Some may lie outside it.
    pub steps: u32,
    /// A team's first threads stay idle for a step, until a warp's spans start at a multiple of this:
    /// a power of two, from 16 bytes.
    pub boundary: u32,
    /// The slots of shared memory that a thread has.
    pub slots: u32,
    /// Those of one stage. The stages come first, then the vectors that are kept.
    pub stage_slots: u32,
    /// The rows of a team that are on chip or on their way there: at least 1.
    pub stages: u32,
    /// The clusters that may start while the previous kernel runs, and read into L2 meanwhile.
    pub early_clusters: u32,
    /// The other clusters may read a row into L2 that is so many further on, unless this is 0.
    pub rows_ahead: u32,
    /// The turns whose rows the early ones read.
    pub early_turns: u8,
    /// Whether the grid has a team for every row.
    pub one_turn: bool,
    /// If not, the stashes hold nothing and every pass reads device memory.
    pub on_chip: bool,
    /// Gives a block rows that are `clusters` apart, not neighbours. Rows that are a multiple of 16
    /// apart have the same alignment whatever their width.
    pub interleaved: bool,
    pub framing: Framing,
    /// Whether a ragged row's packed spans are aligned in every matrix, and every vector starts aligned.
    pub in_step: bool,
}

/// What an entry has chosen to leave out.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Unrolling {
    /// The spans in one turn of a loop over a row. It divides `steps`.
    pub(super) batch: u32,
    /// Whether a thread has just one batch.
    pub(super) spans: bool,
    /// Whether the loop over rows is gone.
    pub(super) rows: bool,
    /// What it takes for granted of a ragged row.
    pub(super) fit: Fit,
}

impl Unrolling {
    pub const NONE: Self = Self {
        batch: 1,
        spans: false,
        rows: false,
        fit: Fit::Unknown,
    };
}

impl TilingPlan {
    /// Whether a block of `teams` adds up their sums by column, so that their spans may differ.
    /// Otherwise they all take those of its first row, and add as a tree, which is quicker if it is low.
    pub fn adds_by_column(&self, teams: u32) -> bool {
        let least = if self.framing == Framing::Aligned {
            9
        } else {
            4
        };
        self.cluster == 1 && teams >= least
    }

    pub fn shared_bytes(&self, block: [u32; 2]) -> u64 {
        let slots = u64::from(block[0] * block[1]) * u64::from(self.slots);
        u64::from(self.scratch_bytes(block)) + slots * u64::from(SLOT_BYTES)
    }

    /// The reductions' part of shared memory, which comes first. The slots after it must start on a
    /// line: an asynchronous copy whose two ends are out of step asks L2 for each sector twice.
    pub(super) fn scratch_bytes(&self, block: [u32; 2]) -> u32 {
        reduce::scratch_bytes(block, self.cluster).next_multiple_of(LINE_BYTES)
    }
}

/// A plan that its launch follows. Only such a one can make a [`Team`](super::Team):
///
/// ```compile_fail,E0616
/// # fn forge(mut tiling: rowfuse_rows::Tiling) {
/// tiling.plan.threads = 7;
/// # }
/// ```
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tiling {
    pub(super) plan: TilingPlan,
    pub(super) precision: Precision,
    pub(super) unrolling: Unrolling,
}

impl Tiling {
    /// # Safety
    /// The kernel that is given this has the plan's grid and shared memory, and a body whose stashes
    /// fit in its slots. The plan's shape and `precision` are as [`Domain::new`] demands, and the views
    /// are as aligned as `framing` and `in_step` say.
    pub unsafe fn new(plan: TilingPlan, precision: Precision) -> Self {
        Self {
            plan,
            precision,
            unrolling: Unrolling::NONE,
        }
    }

    pub fn domain(&self) -> Domain {
        Domain {
            shape: self.plan.shape,
            precision: self.precision,
        }
    }
}
