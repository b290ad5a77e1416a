//! Which tiles there are, and which block works on each.

use crate::{Fragment, PANEL};
use bytemuck::{Pod, Zeroable};
use core::{array, iter, ops::Range};
use rowfuse_device::{SharedSlice, Slice, SliceMut, cluster, thread};

/// A block's piece of work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tile {
    /// Its first row of `a`.
    pub row: u32,
    /// Its first column in the result.
    pub column: u32,
    /// The strips from this row on are another's, and never reach the epilogue.
    pub end_row: u32,
    /// What is added to a row of `a` to give that of the result. It may wrap around.
    pub shift: u32,
    /// The first of its steps along K.
    pub first_step: u32,
    /// Their number. With none, the sums are 0.
    pub steps: u32,
    /// What else the source and the epilogue should know, such as its expert.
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
    /// This block's tiles. `spare` is shared memory that the engine has no use for, and may be empty.
    fn tiles(&self, spare: SharedSlice<u32>) -> impl Iterator<Item = Tile>;

    /// Fills that memory. So many `threads` from the block's first call it, and then meet.
    fn prepare(&self, _spare: SharedSlice<u32>, _threads: u32) {}

    /// What the tiles of a cluster have in common in every turn.
    fn sharing(&self) -> Sharing {
        Sharing::Neither
    }
}

/// Some rows and some steps of a product, across all its columns. The fields are those of a [`Tile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Piece {
    pub row: u32,
    pub end_row: u32,
    pub shift: u32,
    pub first_step: u32,
    pub steps: u32,
    pub group: u32,
}

impl Piece {
    /// The words that one takes in a list.
    pub const WORDS: usize = 6;
    /// The whole product.
    pub const ALL: Self = Self {
        row: 0,
        end_row: u32::MAX,
        shift: 0,
        first_step: 0,
        steps: u32::MAX,
        group: 0,
    };
    /// A list ends at the first piece whose `end_row`, its first word, is 0.
    pub const END: Self = Self {
        end_row: 0,
        ..Self::ALL
    };

    /// Puts it at place `at` of a list.
    #[inline(always)]
    pub fn write(self, list: SliceMut<u32>, at: u32) {
        let words = [
            self.end_row,
            self.row,
            self.shift,
            self.first_step,
            self.steps,
            self.group,
        ];
        for (index, &word) in (at as usize * Self::WORDS..).zip(&words) {
            list.set(index, word);
        }
    }

    /// The one at place `at`, if the list is so long.
    #[inline(always)]
    pub fn read(list: Slice<u32>, at: u32) -> Option<Self> {
        Self::of_words(list.len(), at, |index| list.get(index))
    }

    #[inline(always)]
    fn of_words(len: usize, at: u32, word: impl Fn(usize) -> u32) -> Option<Self> {
        let first = at as usize * Self::WORDS;
        if first + Self::WORDS > len {
            return None;
        }
        let [end_row, row, shift, first_step, steps, group] =
            array::from_fn(|index| word(first + index));
        (end_row != 0).then_some(Self {
            row,
            end_row,
            shift,
            first_step,
            steps,
            group,
        })
    }
}

/// Every tile of a dense product. It goes along bands, so that the tiles of one turn are
/// about a square, whose factors L2 holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Raster {
    /// The rows and columns of a cluster's tiles together, and those between one block's and the next's.
    patch: [u32; 2],
    apart: [u32; 2],
    rows: [u32; 2],
    /// The patches in a row of them.
    across: u32,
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

    /// For an M x N x K product in tiles of these rows and columns. A cluster has two blocks, unless
    /// they share nothing.
    pub fn new([m, n, k]: [u32; 3], [rows, columns]: [u32; 2], sharing: Sharing) -> Self {
        let apart = match sharing {
            Sharing::Neither => [0, 0],
            Sharing::A => [0, columns],
            Sharing::B => [rows, 0],
        };
        let (patch, steps) = ([rows + apart[0], columns + apart[1]], k.div_ceil(PANEL));
        // The larger factor is read once for each band.
        let axis = usize::from(n <= m);
        Self {
            patch,
            apart,
            rows: [0, m],
            across: n.div_ceil(patch[1]),
            band: Self::BAND.div_ceil(patch[axis]),
            axis: axis as u32,
            steps,
            parts: 1,
            steps_per_part: steps,
        }
    }

    /// Only these rows, with K cut into `parts`. The results of several parts lie below each other
    /// from row 0 on, each in [`part_rows`](Self::part_rows).
    pub fn cut(self, rows: Range<u32>, parts: u32) -> Self {
        Self {
            rows: [rows.start, rows.end],
            parts,
            steps_per_part: self.steps.div_ceil(parts),
            ..self
        }
    }

    /// The rows that it covers.
    pub fn rows(&self) -> Range<u32> {
        self.rows[0]..self.rows[1]
    }

    /// Their number, in whole fragments.
    #[inline(always)]
    pub fn part_rows(&self) -> u32 {
        (self.rows[1] - self.rows[0]).next_multiple_of(Fragment::ROWS)
    }

    /// The turns of all clusters together.
    pub fn turns(&self) -> u64 {
        self.turns_of(self.rows[1] - self.rows[0]) * u64::from(self.parts)
    }

    /// Those of a piece with so many rows.
    #[inline(always)]
    pub fn turns_of(&self, rows: u32) -> u64 {
        u64::from(rows.div_ceil(self.patch[0].max(1))) * u64::from(self.across)
    }

    /// The most steps that a tile has.
    pub fn steps_per_tile(&self) -> u32 {
        self.steps_per_part
    }

    /// The rows from the top whose tiles fit in whole turns of so many clusters.
    pub fn rows_in_whole_turns(&self, clusters: u32) -> u32 {
        let whole = self.turns() - self.turns() % u64::from(clusters.max(1));
        (whole / u64::from(self.across.max(1))) as u32 * self.patch[0]
    }

    #[inline(always)]
    fn part(&self, part: u32) -> Option<Piece> {
        let shift = (part * self.part_rows()).wrapping_sub(self.rows[0]);
        (part < self.parts).then_some(Piece {
            row: self.rows[0],
            shift: if self.parts > 1 { shift } else { 0 },
            first_step: part * self.steps_per_part,
            steps: self.steps_per_part,
            ..Piece::ALL
        })
    }

    /// The clusters take the tiles of one piece after another, in turns.
    #[inline(always)]
    fn walk(&self, piece_at: impl Fn(u32) -> Option<Piece>) -> impl Iterator<Item = Tile> {
        let (mut at, mut index) = (0, cluster::index());
        iter::from_fn(move || {
            loop {
                let piece = piece_at(at)?;
                let end_row = piece.end_row.min(self.rows[1]);
                let down = end_row
                    .saturating_sub(piece.row)
                    .div_ceil(self.patch[0].max(1));
                if let Some(later) = index.checked_sub(down * self.across) {
                    (at, index) = (at + 1, later);
                    continue;
                }
                let [row, column] = self.corner(index, down);
                index += thread::grid_dim_x() >> cluster::size().trailing_zeros();
                return Some(Tile {
                    row: piece.row + row,
                    column,
                    end_row,
                    shift: piece.shift,
                    first_step: piece.first_step,
                    steps: self.steps.saturating_sub(piece.first_step).min(piece.steps),
                    group: piece.group,
                });
            }
        })
    }

    /// That of this block's tile in patch `index`, of a piece that is `down` patches high.
    #[inline(always)]
    fn corner(&self, index: u32, down: u32) -> [u32; 2] {
        let divide = |value: u32, by: u32| (value / by.max(1), value % by.max(1));
        let along_axes = |[one, other]: [u32; 2]| match self.axis {
            0 => [one, other],
            _ => [other, one],
        };
        let [short, long] = along_axes([down, self.across]);
        let (band, index) = divide(index, self.band * long);
        let start = band * self.band;
        let (along, inside) = divide(index, self.band.min(short - start));
        let patch = along_axes([start + inside, along]);
        [0, 1].map(|axis| patch[axis] * self.patch[axis] + cluster::rank() * self.apart[axis])
    }
}

impl Scheduler for Raster {
    #[inline(always)]
    fn tiles(&self, _: SharedSlice<u32>) -> impl Iterator<Item = Tile> {
        self.walk(|at| self.part(at))
    }

    fn sharing(&self) -> Sharing {
        match self.apart {
            [0, 0] => Sharing::Neither,
            [0, _] => Sharing::A,
            _ => Sharing::B,
        }
    }
}

/// The tiles of some [`Piece`]s, which an earlier kernel has listed. So the host need not know how
/// many rows count, or which expert has them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Listed {
    /// The whole product, to which each piece is cut back.
    pub raster: Raster,
    /// If this has no words, the tiles are the raster's own.
    pub pieces: Slice<u32>,
}

impl Scheduler for Listed {
    #[inline(always)]
    fn tiles(&self, spare: SharedSlice<u32>) -> impl Iterator<Item = Tile> {
        let copied = self.pieces.len().min(spare.len());
        self.raster
            .walk(move |at| match (at as usize + 1) * Piece::WORDS {
                _ if self.pieces.is_empty() => self.raster.part(at),
                end if end <= copied => Piece::of_words(copied, at, |index| spare.get(index)),
                _ => Piece::read(self.pieces, at),
            })
    }

    /// Behind an epilogue's stores, each load from global memory would take longer than the ring lasts.
    #[inline(always)]
    fn prepare(&self, spare: SharedSlice<u32>, threads: u32) {
        let copied = self.pieces.len().min(spare.len());
        for index in (thread::thread_idx_x() as usize..copied).step_by(threads as usize) {
            spare.set(index, self.pieces.get(index));
        }
    }

    fn sharing(&self) -> Sharing {
        self.raster.sharing()
    }
}
