//! The columns that one thread handles at once.
//!
//! A *packed* span is 16 bytes of neighbouring columns, all in the row or all outside it. What the
//! packed spans leave at the two ends of a ragged row is its *fringe*, of fewer columns than two
//! spans have. The team's first threads take those as *scattered* spans. For 35 columns of bf16
//! that start 5 columns before an aligned address:
//!
//! ```text
//! column    0 1 2 3 4 | 5 .. 12 | 13 .. 20 | 21 .. 28 | 29 30 31 32 33 34
//! thread    0 1 2 3 4 |    0    |    1     |    2     |  5  6  7  0  1  2
//! ```
//!
//! So the packed spans, which are nearly all, need no masks and no partial stores.

use crate::{element::Float, reduce::Combine, vector::Vector};
use core::{hint::select_unpredictable, marker::PhantomData};
use rowfuse_device::{hint::unhoisted, warp::warp_shuffle_xor};

/// The most spans that a thread takes at a time.
pub const MAX_BATCH: usize = 4;
/// The threads that a team needs for the fringe, in the narrowest element type.
pub const FRINGE_THREADS: u32 = 8;
/// The lanes of a span of the fringe.
pub(super) const FRINGE_LANES: usize = 2;

/// What is known of the addresses of packed spans.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum Fit {
    /// They are aligned in every operand, and there is no fringe.
    Aligned,
    /// They are aligned in every matrix, and straddle whole packets of every vector.
    InStep,
    /// They are aligned in every matrix.
    Matrices,
    Unknown,
}

/// Up to `T::LANES` columns. Some or all of them may lie outside the row.
#[derive(Clone, Copy)]
pub struct Span<T> {
    pub(super) column: i32,
    /// The columns that count for this kind of span: `width` of them, from `left` on.
    pub(super) left: u32,
    pub(super) width: u32,
    pub(super) row_exists: bool,
    pub(super) fit: Fit,
    /// For a scattered span, its lanes and the distance between their columns.
    pub(super) scatter: Option<(usize, u32)>,
    /// Where the span lies in a thread's part of a stash.
    pub(super) slot_offset: u32,
    pub(super) element: PhantomData<T>,
}

impl<T: Float> Span<T> {
    /// In an aligned row of `columns`.
    pub(super) fn packed(column: i32, columns: u32) -> Self {
        Self {
            column,
            left: 0,
            width: columns,
            row_exists: true,
            fit: Fit::Aligned,
            scatter: None,
            slot_offset: 0,
            element: PhantomData,
        }
    }

    /// `lanes` columns that are `distance` apart.
    pub(super) fn scattered(column: i32, columns: u32, lanes: usize, distance: u32) -> Self {
        Self {
            fit: Fit::Unknown,
            scatter: Some((lanes, distance)),
            ..Self::packed(column, columns)
        }
    }

    /// Puts `fill` in the lanes that lie outside the row.
    pub fn masked(self, values: Vector<T>, fill: f32) -> Vector<T> {
        Vector::from_fn(|lane| {
            if self.counts(lane) {
                values.lane(lane)
            } else {
                fill
            }
        })
    }

    /// The sum of the lanes that lie in the row. It costs less than a mask on each.
    pub fn sum_of(self, values: Vector<T>) -> f32 {
        self.reduced(values, 0.0, Vector::sum)
    }

    /// The sum of those lanes' products.
    pub fn dot_of(self, one: Vector<T>, other: Vector<T>) -> f32 {
        let other = if self.is_scattered() {
            self.masked(other, 0.0)
        } else {
            other
        };
        self.reduced(one, 0.0, |one| one.dot(other))
    }

    /// The largest of those lanes, or minus infinity.
    pub fn max_of(self, values: Vector<T>) -> f32 {
        self.reduced(values, f32::NEG_INFINITY, Vector::max)
    }

    fn reduced(self, values: Vector<T>, neutral: f32, reduce: impl Fn(Vector<T>) -> f32) -> f32 {
        match self.scatter {
            None => select_unpredictable(self.is_whole(), reduce(values), neutral),
            Some(_) => reduce(self.masked(values, neutral)),
        }
    }

    /// Combines one value for each packed span over a group of `COLUMNS`, a power of two that a warp's
    /// spans cover. The problem has fixed its columns for so many neighbours, and
    /// the whole warp calls this. The fringe has no group.
    pub fn over_group<const COLUMNS: usize, R: Combine>(self, value: R) -> R {
        const { assert!(COLUMNS.is_power_of_two() && COLUMNS <= 128) }
        let distances = [16, 8, 4, 2, 1].into_iter();
        let within = distances.filter(|it| *it < COLUMNS / T::LANES && !self.is_scattered());
        within.fold(value, |value, distance| {
            let other = |index| warp_shuffle_xor(value.word(index), distance as u32);
            value.combine(R::from_words(other))
        })
    }

    pub fn contains(self, column: u32) -> bool {
        (self.is_scattered() || self.is_whole()) && self.covers(column)
    }

    /// As `contains`, but a packed span need not lie in the row.
    fn covers(self, column: u32) -> bool {
        match self.scatter {
            None => column.wrapping_sub(self.column as u32) < T::LANES as u32,
            Some(_) => (0..T::LANES).any(|lane| self.holds(lane, column)),
        }
    }

    /// Puts 0 in every lane but that of `column`.
    pub fn only(self, column: u32, values: Vector<T>) -> Vector<T> {
        self.choose(column, values, Vector::splat(0.0))
    }

    /// The lane of `column` from `there`, and all others from `elsewhere`.
    pub fn choose(self, column: u32, there: Vector<T>, elsewhere: Vector<T>) -> Vector<T> {
        let ahead = self.ahead(column);
        Vector::from_fn(
            |lane| match self.counts(lane) && self.offset_of(lane) == ahead {
                true => there.lane(lane),
                false => elsewhere.lane(lane),
            },
        )
    }

    /// From the first lane to `column`. The compiler would otherwise keep a counter for each lane.
    fn ahead(self, column: u32) -> u32 {
        unhoisted(column.wrapping_sub(self.column as u32))
    }

    fn offset_of(self, lane: usize) -> u32 {
        self.distance().wrapping_mul(lane as u32)
    }

    /// The same span, or if it contains `column`, one that lies outside the row.
    pub fn without(self, column: u32) -> Self {
        let row_exists = self.row_exists & !self.covers(column);
        Self { row_exists, ..self }
    }

    /// `column` alone in the first lane, if the span contains it.
    pub fn narrowed_to(self, column: u32) -> Self {
        Self {
            row_exists: self.contains(column),
            ..Self::scattered(column as i32, u32::MAX, 1, 0)
        }
    }

    /// The same span in a row that ends before `column`. A packed one counts whole or not at all.
    pub fn left_of(self, column: u32) -> Self {
        let reach = if self.is_scattered() {
            0
        } else {
            T::LANES as u32 - 1
        };
        let width = self.width.min(column.saturating_sub(self.left + reach));
        Self { width, ..self }
    }

    /// The largest of the lanes that lie in the row and left of `column`, or minus infinity.
    pub fn max_left_of(self, column: u32, values: Vector<T>) -> f32 {
        let is_left = |lane| self.column_of(lane) < column;
        self.max_of(Vector::from_fn(|lane| match is_left(lane) {
            true => values.lane(lane),
            false => f32::NEG_INFINITY,
        }))
    }

    pub(super) fn is_scattered(self) -> bool {
        self.scatter.is_some()
    }

    /// Whether it is one column that is not the thread's own, and so has no slot.
    pub(super) fn is_single(self) -> bool {
        matches!(self.scatter, Some((1, _)))
    }

    /// Whether a packed span counts.
    pub(super) fn is_whole(self) -> bool {
        self.includes(self.column as u32)
    }

    pub(super) fn counts(self, lane: usize) -> bool {
        match self.scatter {
            None => self.is_whole(),
            Some(_) => self.has_lane(lane) && self.includes(self.column_of(lane)),
        }
    }

    pub(super) fn has_lane(self, lane: usize) -> bool {
        self.scatter.is_none_or(|(lanes, _)| lane < lanes)
    }

    /// One comparison serves for both ends, since what lies to the left wraps around.
    fn includes(self, column: u32) -> bool {
        self.row_exists & (column.wrapping_sub(self.left) < self.width)
    }

    pub(super) fn column_of(self, lane: usize) -> u32 {
        (self.column as u32).wrapping_add(self.offset_of(lane))
    }

    /// From one lane's column to the next one's.
    pub(super) fn distance(self) -> u32 {
        self.scatter.map_or(1, |(_, distance)| distance)
    }

    fn holds(self, lane: usize, column: u32) -> bool {
        self.counts(lane) && self.column_of(lane) == column
    }
}
