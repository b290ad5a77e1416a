//! What the host tells a kernel about its rows, and about how they are shared out.

use crate::{device::WARP_SIZE, reduce};

/// The size of a cache line, and of one row of the banks of shared memory.
pub const LINE_BYTES: u32 = 128;
/// The size of a slot of shared memory, which holds one packet.
pub(super) const SLOT_BYTES: u32 = 16;
/// From one slot of a thread to its next. A warp's slots lie side by side, which spreads them over
/// the banks.
pub(super) const SLOT_STEP: u32 = WARP_SIZE * SLOT_BYTES;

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
/// that does not exist: it reads as zeros, and drops what is written.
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

    /// The same row, or else one that does not exist.
    pub fn only_if(self, wanted: bool) -> Self {
        Self {
            exists: self.exists && wanted,
            ..self
        }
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
    /// Packed spans start at aligned addresses of the leading operand.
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
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Layout {
    pub shape: Shape,
    /// `1 / columns`.
    pub inverse_columns: f32,
    /// The blocks that a team spans. Each takes a stretch of the row.
    pub cluster: u32,
    /// The clusters in the grid.
    pub clusters: u32,
    /// The packed spans that a thread has in a row. Some may lie outside it.
    pub steps: u32,
    /// A team's first shifted span lies at a multiple of this: a power of two, from 16 bytes.
    pub boundary: u32,
    /// The slots of shared memory that a thread has.
    pub slots: u32,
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
    pub unrolling: Unrolling,
}

/// What an entry has chosen to unroll. The host's value means nothing, so any two are equal.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Unrolling {
    /// The spans in one turn of a loop over a row. It divides `steps`.
    pub(super) batch: u32,
    /// Whether the loop over rows is gone.
    pub(super) rows: bool,
}

impl Unrolling {
    pub const NONE: Self = Self {
        batch: 1,
        rows: false,
    };
}

impl PartialEq for Unrolling {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Layout {
    pub fn shared_bytes(&self, block: [u32; 2]) -> u64 {
        let slots = u64::from(block[0] * block[1]) * u64::from(self.slots);
        u64::from(self.scratch_bytes(block)) + slots * u64::from(SLOT_BYTES)
    }

    /// The reductions' part of shared memory, which comes first. The slots after it must start on a
    /// line: a background copy whose two ends are out of step asks L2 for each sector twice.
    pub(super) fn scratch_bytes(&self, block: [u32; 2]) -> u32 {
        reduce::scratch_bytes(block, self.cluster).next_multiple_of(LINE_BYTES)
    }
}

/// Pins.
impl Layout {
    /// Every entry starts with this.
    pub(crate) fn any(self) -> Self {
        Self {
            unrolling: Unrolling::NONE,
            ..self
        }
    }

    pub(crate) fn on_chip(self) -> Self {
        Self {
            on_chip: true,
            ..self
        }
    }

    /// On chip, with no check of alignment.
    pub(crate) fn aligned(self) -> Self {
        Self {
            framing: Framing::Aligned,
            interleaved: false,
            ..self.on_chip()
        }
    }

    /// On chip, with any framing but `Aligned`.
    pub(crate) fn unaligned(self) -> Self {
        let framing = match self.framing {
            Framing::Shifted => Framing::Shifted,
            _ => Framing::Fixed,
        };
        Self {
            framing,
            ..self.on_chip()
        }
    }

    pub(crate) fn one_slab(mut self) -> Self {
        self.shape.slabs = Slabs::ONE;
        self
    }

    pub(crate) fn one_stage(self) -> Self {
        Self { stages: 1, ..self }
    }

    /// A team for every row.
    pub(crate) fn one_turn(mut self) -> Self {
        (self.one_turn, self.unrolling.rows) = (true, true);
        self.one_stage()
    }

    /// A multiple of `batch` spans a thread, which it takes that many at a time.
    pub(crate) fn batch(mut self, batch: u32) -> Self {
        (self.steps, self.unrolling.batch) = (self.steps / batch * batch, batch);
        self
    }

    /// Exactly `steps` spans a thread, with no loop over them.
    pub(crate) fn steps(self, steps: u32) -> Self {
        Self {
            steps,
            ..self.batch(steps)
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
