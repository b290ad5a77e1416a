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

use super::{
    Row,
    tiling::{SLOT_STEP, closing_up},
};
use crate::{element::Float, reduce::Combine, vector::Vector};
use core::{array, hint::select_unpredictable, marker::PhantomData};
use rowfuse_device::{
    hint::{rarely, unhoisted},
    warp::warp_shuffle_xor,
};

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
        match self.scatter {
            None => self.is_whole() && column.wrapping_sub(self.column as u32) < T::LANES as u32,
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

    /// The largest of the lanes that lie in the row and left of `column`, or minus infinity.
    pub fn max_left_of(self, column: u32, values: Vector<T>) -> f32 {
        if self.is_scattered() || self.contains(column) {
            rarely();
            let ahead = self.ahead(column) as i32;
            let left = |lane| (self.offset_of(lane) as i32) < ahead;
            return self.max_of(Vector::from_fn(|lane| {
                if left(lane) {
                    values.lane(lane)
                } else {
                    f32::NEG_INFINITY
                }
            }));
        }
        select_unpredictable(
            (self.column as u32) < column,
            self.max_of(values),
            f32::NEG_INFINITY,
        )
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

/// One thread's spans of a row. Copy it to pass over the row again.
///
/// A thread visits all its packed spans, even those outside the row, so that a batch has no branch
/// between them and their loads can overlap.
#[derive(Clone, Copy)]
pub struct Spans<T> {
    pub(super) first: Span<T>,
    pub(super) column_step: i32,
    pub(super) steps: u32,
    pub(super) batch: u32,
    /// The width of the row.
    pub(super) columns: u32,
    /// This thread's place among those that take the fringe. Most lie beyond it.
    pub(super) place: u32,
}

impl<T: Float> Spans<T> {
    /// The same spans in a row that may not exist.
    pub fn of(mut self, row: Row) -> Self {
        self.first.row_exists &= row.exists;
        self
    }

    /// The same spans, whose addresses are worked out where they are used. The compiler would
    /// otherwise do that early, and keep them in registers throughout a loop.
    pub fn recomputed(mut self) -> Self {
        self.first.column = unhoisted(self.first.column as u32) as i32;
        if self.is_ragged() {
            self.first.left = unhoisted(self.first.left);
        }
        self
    }

    /// The packed spans, in an entry that has fixed their number.
    pub fn packed<const STEPS: usize>(self) -> [Span<T>; STEPS] {
        assert!(
            STEPS as u32 == self.steps,
            "the thread has another number of spans"
        );
        array::from_fn(|step| self.nth(step as u32))
    }

    /// Whether the row may have a fringe. It is the same for every thread.
    pub fn is_ragged(self) -> bool {
        self.first.fit != Fit::Aligned
    }

    /// This thread's span of the fringe, if it has one.
    pub fn fringe(self) -> Option<Span<T>> {
        let (lanes, packed) = (T::LANES as u32, self.first);
        // A thread's first column lies left of the packed spans or right of them, its second right.
        let skipped = if self.place < packed.left {
            0
        } else {
            packed.width
        };
        let (column, distance) = (
            self.place.wrapping_add(skipped),
            lanes + packed.width - skipped,
        );

        (self.is_ragged() && self.place < lanes).then(|| Span {
            row_exists: packed.row_exists,
            slot_offset: self
                .steps
                .wrapping_mul(SLOT_STEP)
                .wrapping_sub(closing_up(FRINGE_LANES as u32)),
            ..Span::scattered(column as i32, self.columns, FRINGE_LANES, distance)
        })
    }

    #[inline(always)]
    pub fn for_each(self, mut visit: impl FnMut(Span<T>)) {
        self.for_each_with(
            |_| (),
            #[inline(always)]
            |span, ()| visit(span),
        );
    }

    /// Runs `load` for a whole batch before `visit`. The compiler cannot move a load from device
    /// memory above a store by itself, since they might be to the same address.
    #[inline(always)]
    pub fn for_each_with<V: Copy>(
        self,
        load: impl Fn(Span<T>) -> V,
        mut visit: impl FnMut(Span<T>, V),
    ) {
        let fringe = self.fringe().map(|span| (span, load(span)));
        #[allow(
            clippy::redundant_closure,
            reason = "the call of a `&mut` closure may not be inlined"
        )]
        self.for_each_packed(
            load,
            #[inline(always)]
            |span, loaded| visit(span, loaded),
        );
        if let Some((span, loaded)) = fringe {
            visit(span, loaded);
        }
    }

    #[inline(always)]
    pub(super) fn for_each_packed<V: Copy>(
        self,
        load: impl Fn(Span<T>) -> V,
        mut visit: impl FnMut(Span<T>, V),
    ) {
        let mut step = 0;
        loop {
            let batch: [_; MAX_BATCH] = array::from_fn(|index| {
                let span = self.nth(step + index as u32);
                (index < self.batch as usize).then(|| (span, load(span)))
            });
            #[allow(
                clippy::needless_range_loop,
                reason = "an iterator would keep the array in memory"
            )]
            for index in 0..MAX_BATCH {
                if let Some((span, loaded)) = batch[index] {
                    visit(span, loaded);
                }
            }
            step += self.batch;
            if step >= self.steps {
                break;
            }
        }
    }

    #[inline(always)]
    pub fn fold<A: Copy>(self, mut state: A, include: impl Fn(A, Span<T>) -> A) -> A {
        self.for_each(|span| state = include(state, span));
        state
    }

    /// [`fold`](Self::fold), with the loads of a batch first, as in [`for_each_with`](Self::for_each_with).
    #[inline(always)]
    pub fn fold_with<V: Copy, A: Copy>(
        self,
        load: impl Fn(Span<T>) -> V,
        mut state: A,
        include: impl Fn(A, Span<T>, V) -> A,
    ) -> A {
        self.for_each_with(
            load,
            #[inline(always)]
            |span, loaded| state = include(state, span, loaded),
        );
        state
    }

    /// What `read` gives in `column`, if that is one of this thread's.
    pub fn find(self, column: u32, read: impl Fn(Span<T>) -> Vector<T>) -> Option<f32> {
        let value_in = |span: Span<T>| {
            span.contains(column)
                .then(|| span.only(column, read(span)).sum())
        };
        let step = column
            .wrapping_sub(self.first.column as u32)
            .checked_div(self.column_step as u32)?;
        let packed = (step < self.steps).then(|| self.nth(step));
        (packed.and_then(value_in)).or_else(|| self.fringe().and_then(value_in))
    }

    pub(super) fn nth(self, step: u32) -> Span<T> {
        let column = self.first.column + step as i32 * self.column_step;
        Span {
            column,
            slot_offset: step.wrapping_mul(SLOT_STEP),
            ..self.first
        }
    }
}
