//! Which tiles there are, and which block works on each.

use crate::PANEL;
use bytemuck::{Pod, Zeroable};
use rowfuse_device::{cluster, thread};

/// A block's piece of work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tile {
    /// Its first row in the result.
    pub row: u32,
    /// Its first column.
    pub column: u32,
    /// The first of its steps along K.
    pub first_step: u32,
    /// Their number. With none, the sums are 0.
    pub steps: u32,
    /// What else the source and the epilogue should know, such as its part of K or its expert.
    pub group: u32,
}

/// The factor whose panels are the same in all the blocks of a cluster, which then read them once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Sharing {
    Neither,
    A,
    B,
}

/// Hands out tiles. Any of a block's threads may ask, and must get the same ones. The blocks of a
/// cluster must get as many tiles, with as many steps.
pub trait Scheduler {
    /// This block's tile in turn `turn`, which counts from 0. The first `None` ends the block.
    fn tile(&self, turn: u32) -> Option<Tile>;

    /// What the tiles of a cluster have in common in every turn.
    fn sharing(&self) -> Sharing {
        Sharing::Neither
    }
}

/// Every tile of a dense product. It goes along bands, so that the tiles of one turn are
/// about a square, whose factors L2 holds. A tile's `group` is its part of K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Raster {
    /// The rows and columns of a cluster's tiles together, and those between one block's and the next's.
    patch: [u32; 2],
    shift: [u32; 2],
    /// The patches down and across.
    patches: [u32; 2],
    /// The patches in a band's short side, and that side's axis: 0 for rows, or 1 for columns.
    band: u32,
    axis: u32,
    steps: u32,
    parts: u32,
    steps_per_part: u32,
}

// SAFETY: it is all words.
unsafe impl Zeroable for Raster {}
// SAFETY: as above. Wrong values give wrong tiles, whose accesses are all checked.
unsafe impl Pod for Raster {}

impl Raster {
    const BAND: u32 = 2048;

    /// For an M x N x K product in tiles of these rows and columns, with K cut into `parts`. A cluster
    /// has two blocks, unless they share nothing.
    pub fn new(
        [m, n, k]: [u32; 3],
        [rows, columns]: [u32; 2],
        sharing: Sharing,
        parts: u32,
    ) -> Self {
        let shift = match sharing {
            Sharing::Neither => [0, 0],
            Sharing::A => [0, columns],
            Sharing::B => [rows, 0],
        };
        let (patch, steps) = ([rows + shift[0], columns + shift[1]], k.div_ceil(PANEL));
        // The larger factor is read once for each band.
        let axis = usize::from(n <= m);
        Self {
            patch,
            shift,
            patches: [m.div_ceil(patch[0]), n.div_ceil(patch[1])],
            band: Self::BAND.div_ceil(patch[axis]),
            axis: axis as u32,
            steps,
            parts,
            steps_per_part: steps.div_ceil(parts),
        }
    }

    /// The turns of all clusters together.
    pub fn turns(&self) -> u64 {
        u64::from(self.patches[0]) * u64::from(self.patches[1]) * u64::from(self.parts)
    }

    /// The most steps that a tile has.
    pub fn steps_per_tile(&self) -> u32 {
        self.steps_per_part
    }

    /// The rows from the top whose tiles fit in whole turns of so many clusters.
    pub fn rows_in_whole_turns(&self, clusters: u32) -> u32 {
        let whole = self.turns() - self.turns() % u64::from(clusters.max(1));
        (whole / u64::from(self.patches[1].max(1))) as u32 * self.patch[0]
    }

    /// The rows that the tiles cover, which may be more than M.
    pub fn padded_rows(&self) -> u32 {
        self.patches[0] * self.patch[0]
    }
}

impl Scheduler for Raster {
    #[inline(always)]
    fn tile(&self, turn: u32) -> Option<Tile> {
        let divide = |value: u32, by: u32| (value / by.max(1), value % by.max(1));
        let clusters = thread::grid_dim_x() >> cluster::size().trailing_zeros();
        let [down, across] = self.patches;
        let index = turn * clusters + cluster::index();
        if index >= down * across * self.parts {
            return None;
        }
        let (group, index) = divide(index, down * across);
        let [short, long] = if self.axis == 0 {
            [down, across]
        } else {
            [across, down]
        };
        let (band, index) = divide(index, self.band * long);
        let start = band * self.band;
        let (along, inside) = divide(index, self.band.min(short - start));
        let [row, column] = if self.axis == 0 {
            [start + inside, along]
        } else {
            [along, start + inside]
        };
        let first_step = group * self.steps_per_part;
        Some(Tile {
            row: row * self.patch[0] + cluster::rank() * self.shift[0],
            column: column * self.patch[1] + cluster::rank() * self.shift[1],
            first_step,
            steps: self
                .steps
                .saturating_sub(first_step)
                .min(self.steps_per_part),
            group,
        })
    }

    fn sharing(&self) -> Sharing {
        match self.shift {
            [0, 0] => Sharing::Neither,
            [0, _] => Sharing::A,
            _ => Sharing::B,
        }
    }
}
