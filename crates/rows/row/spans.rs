//! The passes of a thread over its spans.

use super::{
    MAX_BATCH, Row, Span,
    span::{FRINGE_LANES, Fit},
    tiling::{SLOT_STEP, closing_up},
};
use crate::{element::Float, vector::Vector};
use core::array;
use rowfuse_device::hint::unhoisted;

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
    /// Whether the entry has fixed their number, so that each step is code of its own.
    pub(super) is_unrolled: bool,
    /// The width of the row.
    pub(super) columns: u32,
    /// This thread's place among those that take the fringe. Most lie beyond it.
    pub(super) place: u32,
}

/// What [`Spans::keep`] has read: for each packed span, and then for the fringe.
pub struct Registers<T, const N: usize>([[Vector<T>; N]; MAX_BATCH + 1]);

impl<T: Float, const N: usize> Registers<T, N> {
    /// Those of one span, if any were kept.
    #[inline(always)]
    pub fn get(&self, spans: Spans<T>, span: Span<T>) -> Option<[Vector<T>; N]> {
        match (spans.is_unrolled, span.is_scattered()) {
            (false, _) => None,
            (true, true) => Some(self.0[MAX_BATCH]),
            (true, false) => Some(self.0[(span.slot_offset / SLOT_STEP) as usize % MAX_BATCH]),
        }
    }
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

    /// In an entry that has fixed the number of spans, reads them all now. Any other keeps nothing.
    #[inline(always)]
    pub fn keep<const N: usize>(self, read: impl Fn(Span<T>) -> [Vector<T>; N]) -> Registers<T, N> {
        let mut values = [[Vector::splat(0.0); N]; MAX_BATCH + 1];
        if self.is_unrolled {
            if let Some(span) = self.fringe() {
                values[MAX_BATCH] = read(span);
            }
            #[allow(
                clippy::needless_range_loop,
                reason = "an iterator would keep the array in memory"
            )]
            for step in 0..MAX_BATCH {
                if step < self.batch as usize {
                    // The compiler would otherwise leave their arithmetic until after the reduction.
                    let now = |value: f32| f32::from_bits(unhoisted(value.to_bits()));
                    values[step] = read(self.nth(step as u32)).map(|it| it.map(now));
                }
            }
        }
        Registers(values)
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

    /// What `visit` gives for the span that has `column`, if that is one of this thread's.
    #[inline(always)]
    pub fn at<V>(self, column: u32, visit: impl Fn(Span<T>) -> V) -> Option<V> {
        let step = column
            .wrapping_sub(self.first.column as u32)
            .checked_div(self.column_step as u32)?;
        if step < self.steps && self.nth(step).contains(column) {
            return Some(visit(self.nth(step)));
        }
        match self.fringe() {
            Some(span) if span.contains(column) => Some(visit(span)),
            _ => None,
        }
    }

    /// What `read` gives in such a `column`.
    pub fn find(self, column: u32, read: impl Fn(Span<T>) -> Vector<T>) -> Option<f32> {
        self.at(column, |span| span.only(column, read(span)).sum())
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
