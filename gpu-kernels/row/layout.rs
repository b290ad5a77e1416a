//! What the host tells a kernel about its rows, and about how they are shared out.

use crate::{
    device::{Eviction, WARP_SIZE},
    reduce,
};

/// The size of a slot of shared memory, which holds one packet.
pub(super) const SLOT_BYTES: u32 = 16;

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Shape {
    pub rows: u32,
    pub columns: u32,
    pub slabs: Slabs,
}

impl Shape {
    /// All rows in one slab.
    pub fn new(rows: u32, columns: u32) -> Self {
        Self {
            rows,
            columns,
            slabs: Slabs::ONE,
        }
    }

    pub fn row(&self, index: u32) -> Row {
        let Slabs {
            rows,
            reciprocal,
            shift,
        } = self.slabs;
        let slab = ((u64::from(index) * u64::from(reciprocal)) >> shift) as u32;
        let in_slab = index.wrapping_sub(slab.wrapping_mul(rows));
        Row {
            index,
            slab,
            in_slab,
            exists: index < self.rows,
            stage: 0,
            is_first: true,
        }
    }
}

/// The number of rows in a slab. The GPU has no integer division, so the host also works out a
/// multiplier that stands in for it, exactly, for every row below 2^31.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Slabs {
    rows: u32,
    reciprocal: u32,
    shift: u32,
}

impl Slabs {
    /// Every row is in slab 0.
    pub const ONE: Self = Self {
        rows: 0,
        reciprocal: 0,
        shift: 0,
    };

    pub fn of(rows: u32) -> Self {
        let shift = 31 + rows.next_power_of_two().ilog2();
        Self {
            rows,
            reciprocal: (1u64 << shift).div_ceil(rows.into()) as u32,
            shift,
        }
    }

    /// 0 for [`Self::ONE`].
    pub fn rows(self) -> u32 {
        self.rows
    }
}

/// A row's place in the operands, and in its team's turns.
///
/// All teams of a block take every turn, since they share barriers. Past the last row they get one
/// that does not exist: it has no spans, and its scalars are neither read nor written.
#[derive(Clone, Copy)]
pub struct Row {
    pub(super) index: u32,
    pub(super) slab: u32,
    pub(super) in_slab: u32,
    pub(super) exists: bool,
    pub(super) stage: u32,
    pub(super) is_first: bool,
}

impl Row {
    pub fn index(self) -> u32 {
        self.index
    }

    pub fn exists(self) -> bool {
        self.exists
    }
}

/// How a row is cut into spans.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Framing {
    /// Every row of every operand is a whole number of aligned spans, so nothing is checked.
    Aligned,
    /// Spans start where the leading operand has a 16-byte boundary, so the first one may begin
    /// before the row does.
    Shifted,
    /// Spans start at column 0 wherever the row lies, which fixes the order of the sums.
    Fixed,
}

/// The block's x is a team's threads, and its y is the teams.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Layout {
    pub shape: Shape,
    /// The blocks that a team spans. Each takes a stretch of the row.
    pub cluster: u32,
    /// The clusters in the grid.
    pub clusters: u32,
    /// The most spans that a thread has in one row.
    pub steps: u32,
    /// The rows of a team that are on chip or on their way there: at least 1.
    pub stages: u32,
    /// The clusters that may start while the previous kernel runs, and read into L2 meanwhile.
    pub early_clusters: u32,
    /// Whether the grid has a team for every row.
    pub one_turn: bool,
    /// If not, the stashes hold nothing and every pass reads device memory.
    pub on_chip: bool,
    /// Gives a block rows that are `clusters` apart, not neighbours. Rows that are a multiple of 16
    /// apart have the same alignment whatever their width.
    pub interleaved: bool,
    pub framing: Framing,
    pub eviction: Eviction,
}

impl Layout {
    /// The shared memory of a block in which each thread has `slots` for each of its spans.
    pub fn shared_bytes(&self, [threads, teams]: [u32; 2], slots: u32) -> u64 {
        let per_span = u64::from(threads * teams * SLOT_BYTES) * u64::from(self.steps);
        u64::from(self.scratch_bytes(threads * teams)) + per_span * u64::from(slots)
    }

    /// The reductions' part of shared memory, which comes first.
    pub(super) fn scratch_bytes(&self, block_threads: u32) -> u32 {
        reduce::scratch_bytes(block_threads / WARP_SIZE, self.cluster)
    }

    /// A pin for a grid with a team for every row, which needs no loop over rows.
    pub fn one_turn(self) -> Self {
        Self {
            one_turn: true,
            stages: 1,
            ..self
        }
    }

    /// A pin for rows that fit on chip.
    pub fn on_chip(self) -> Self {
        Self {
            on_chip: true,
            ..self
        }
    }

    /// A pin for rows that fit on chip and need no check of alignment.
    pub fn aligned(self) -> Self {
        Self {
            framing: Framing::Aligned,
            interleaved: false,
            ..self.on_chip()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Shape, Slabs};

    #[test]
    fn the_multiplier_divides_exactly() {
        let last = (1 << 31) - 1;
        for per_slab in (1..300).chain([65535, 65537, 1_000_003, (1 << 30) - 1, 1 << 30]) {
            let shape = Shape {
                slabs: Slabs::of(per_slab),
                ..Shape::new(last, 1)
            };
            let last_slab = last / per_slab * per_slab;
            for index in [0, per_slab - 1, per_slab, last_slab - 1, last_slab, last] {
                let row = shape.row(index);
                assert_eq!(
                    (row.slab, row.in_slab),
                    (index / per_slab, index % per_slab)
                );
            }
        }
    }
}
