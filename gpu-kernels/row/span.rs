//! The columns that one thread handles at once.

use crate::{element::Float, vector::Vector};
use core::marker::PhantomData;

/// `T::LANES` neighbouring columns. Those of a row's first and last span may lie outside it.
#[derive(Clone, Copy)]
pub struct Span<T> {
    pub(super) column: i32,
    /// The width of the row.
    pub(super) columns: u32,
    /// Whether this span is known to be whole, and aligned in every operand.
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
        if self.aligned || lies_within(self.column, T::LANES, self.columns) {
            return values;
        }
        Vector::from_fn(
            |lane| match lies_within(self.column + lane as i32, 1, self.columns) {
                true => values.lane(lane),
                false => fill,
            },
        )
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

pub(super) fn lies_within(column: i32, len: usize, columns: u32) -> bool {
    column >= 0 && column + len as i32 <= columns as i32
}

/// One thread's spans of a row. Copy it to pass over the row again.
#[derive(Clone, Copy)]
pub struct Spans<T> {
    pub(super) next: Span<T>,
    pub(super) end: i32,
    pub(super) column_step: i32,
    pub(super) slot_step: u32,
}

impl<T: Float> Spans<T> {
    /// The same spans, or none if the row does not exist.
    pub fn of(self, row: super::Row) -> Self {
        Self {
            end: if row.exists { self.end } else { i32::MIN },
            ..self
        }
    }
}

impl<T: Float> IntoIterator for Spans<T> {
    type Item = Span<T>;
    type IntoIter = Walk<T>;

    fn into_iter(self) -> Walk<T> {
        Walk(self)
    }
}

pub struct Walk<T>(Spans<T>);

impl<T: Float> Iterator for Walk<T> {
    type Item = Span<T>;

    fn next(&mut self) -> Option<Span<T>> {
        let Self(spans) = self;
        let span = spans.next;
        spans.next.column += spans.column_step;
        spans.next.slot_offset += spans.slot_step;
        (span.column < spans.end).then_some(span)
    }
}
