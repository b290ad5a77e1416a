//! The columns that one thread handles at once.

use super::{Row, layout::SLOT_STEP};
use crate::{device::unhoisted, element::Float, vector::Vector};
use core::{array, marker::PhantomData};

/// The most spans that a thread takes at a time.
pub const MAX_BATCH: usize = 4;

/// `T::LANES` neighbouring columns. Some or all of them may lie outside the row.
#[derive(Clone, Copy)]
pub struct Span<T> {
    pub(super) column: i32,
    /// The width of the row, which is 0 if it does not exist.
    pub(super) columns: u32,
    /// Whether this span is known to be aligned in every operand, and all in or all out of the row.
    pub(super) aligned: bool,
    /// Where the span lies in a thread's part of a stash.
    pub(super) slot_offset: u32,
    element: PhantomData<T>,
}

impl<T: Float> Span<T> {
    pub(crate) fn new(column: i32, columns: u32, aligned: bool) -> Self {
        Self {
            column,
            columns,
            aligned,
            slot_offset: 0,
            element: PhantomData,
        }
    }

    /// Puts `fill` in the lanes that lie outside the row.
    pub fn masked(self, values: Vector<T>, fill: f32) -> Vector<T> {
        if self.aligned {
            return if self.touches_row() {
                values
            } else {
                Vector::splat(fill)
            };
        }
        if lies_within(self.column, T::LANES, self.columns) {
            return values;
        }
        Vector::from_fn(
            |lane| match lies_within(self.column + lane as i32, 1, self.columns) {
                true => values.lane(lane),
                false => fill,
            },
        )
    }

    pub fn touches_row(self) -> bool {
        touches(self.column, T::LANES, self.columns, self.aligned)
    }

    pub fn contains(self, column: u32) -> bool {
        column.wrapping_sub(self.column as u32) < T::LANES as u32
    }

    /// Puts 0 in every lane but that of `column`.
    pub fn only(self, column: u32, values: Vector<T>) -> Vector<T> {
        let wanted = column.wrapping_sub(self.column as u32);
        Vector::from_fn(|lane| {
            if lane as u32 == wanted {
                values.lane(lane)
            } else {
                0.0
            }
        })
    }
}

/// Whether any of `len` columns lies in the row. Aligned ones never begin before it.
pub(super) fn touches(column: i32, len: usize, columns: u32, aligned: bool) -> bool {
    match aligned {
        true => column < columns as i32,
        false => column.max(0) < (column + len as i32).min(columns as i32),
    }
}

pub(super) fn lies_within(column: i32, len: usize, columns: u32) -> bool {
    // One comparison serves for both ends, since a negative column wraps around.
    (column as u32) < (columns + 1).saturating_sub(len as u32)
}

/// One thread's spans of a row. Copy it to pass over the row again.
///
/// A thread visits them all, even those past the row's end, so that a batch has no branch between
/// its spans and their loads can overlap.
#[derive(Clone, Copy)]
pub struct Spans<T> {
    pub(super) first: Span<T>,
    pub(super) column_step: i32,
    pub(super) steps: u32,
    pub(super) batch: u32,
}

impl<T: Float> Spans<T> {
    /// The same spans in a row that may not exist.
    pub fn of(mut self, row: Row) -> Self {
        self.first.columns = if row.exists { self.first.columns } else { 0 };
        if !self.first.aligned {
            // Otherwise each lane's column is worked out once for all rows, and takes a register.
            self.first.column = unhoisted(self.first.column);
        }
        self
    }

    /// All the spans, in a layout with `STEPS` steps.
    pub fn to_array<const STEPS: usize>(self) -> [Span<T>; STEPS] {
        array::from_fn(|step| self.nth(step as u32))
    }

    pub fn for_each(self, mut visit: impl FnMut(Span<T>)) {
        self.for_each_with(|_| (), |span, ()| visit(span));
    }

    /// Runs `load` for a whole batch before `visit`. The compiler cannot move a load from device
    /// memory above a store by itself, since they might be to the same address.
    pub fn for_each_with<V: Copy>(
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

    pub fn fold<A: Copy>(self, mut state: A, include: impl Fn(A, Span<T>) -> A) -> A {
        self.for_each(|span| state = include(state, span));
        state
    }

    /// The span that has `column`, if it is one of this thread's.
    pub fn find(self, column: u32) -> Option<Span<T>> {
        let step = column
            .wrapping_sub(self.first.column as u32)
            .checked_div(self.column_step as u32)?;
        (step < self.steps)
            .then(|| self.nth(step))
            .filter(|span| span.contains(column))
    }

    fn nth(self, step: u32) -> Span<T> {
        let column = self.first.column + step as i32 * self.column_step;
        Span {
            column,
            slot_offset: step.wrapping_mul(SLOT_STEP),
            ..self.first
        }
    }
}
