//! One row of an operand, and the ways that a span moves in and out of it.

use super::{
    Domain, Format, Row, Source, Span, Spans,
    run::{Alignment, Run},
    span::{FRINGE_LANES, Fit},
};
use crate::{
    element::{E4m3, E5m2, Element, F32, Float},
    vector::Vector,
};
use core::marker::PhantomData;
use rowfuse_device::{
    global,
    hint::{settled, unhoisted},
    thread,
};

/// The elements of one row. A row that does not exist reads as 0, and drops what is written.
#[derive(Clone, Copy)]
pub struct Line {
    pub(super) exists: bool,
    /// Of column 0.
    pub(super) address: u64,
    /// The low half of its distance from the first row.
    pub(super) offset: u32,
    /// The address past the last byte of the operand.
    pub(super) end: u64,
    /// In elements.
    pub(super) stride: i64,
    pub(super) format: Format,
    /// Of packed spans in a ragged row, where the entry's form says no more.
    pub(super) alignment: Alignment,
    /// Spans are cut to suit the matrices, not the vectors.
    pub(super) is_vector: bool,
}

impl Source for Line {
    fn format(&self) -> Format {
        self.format
    }

    fn line(&self, _: Row) -> Line {
        *self
    }
}

impl Line {
    /// Lanes outside the row are 0.
    pub fn load<T: Float>(self, span: Span<T>) -> Vector<T> {
        if !self.is_present() {
            Vector::splat(0.0)
        } else if span.is_scattered() {
            match self.format.is_wide::<T>() {
                true => self.load_scattered::<F32, T>(span),
                false => self.load_scattered::<T, T>(span),
            }
        } else if self.format.is_wide::<T>() {
            Vector::unpack_wide(|index| self.run::<F32, T>(span, index).load())
        } else {
            Vector::unpack(self.run::<T, T>(span, 0).load())
        }
    }

    /// Rounds to the line's format, unless that is FP8. Lanes outside the row are dropped.
    pub fn store<T: Float>(self, span: Span<T>, values: Vector<T>) {
        if self.format.is_wide::<T>() {
            self.store_as::<F32, T>(span, values);
        } else if self.is_present() {
            self.store_as::<T, T>(span, values);
        }
    }

    /// As [`Self::store`], for a line of FP8.
    pub fn store_fp8<T: Float>(self, span: Span<T>, values: Vector<T>) {
        match self.format {
            Format::E4m3 => self.store_as::<E4m3, T>(span, values),
            Format::E5m2 => self.store_as::<E5m2, T>(span, values),
            _ => {}
        }
    }

    /// One element, or `None` if the line is absent or has no such column.
    pub fn get<T: Float>(self, domain: &Domain, column: u32) -> Option<f32> {
        let columns = domain.columns_of::<T>();
        let span = Span::<T>::scattered(column as i32, columns, 1, 0);
        (self.is_present() && column < columns).then(|| self.load(span).lane(0))
    }

    /// Tests the alignment once for `visit`, which then need not for each of the packed `spans`.
    /// They are a multiple of 16 bytes apart. This is for a line that is not FP8.
    #[inline(always)]
    pub fn with_alignment<T: Float>(self, spans: Spans<T>, mut visit: impl FnMut(Self)) {
        match self.is_aligned(spans) {
            true => visit(self.with(Alignment::Certain)),
            false => visit(self.with(Alignment::Elementwise)),
        }
    }

    pub(super) fn is_aligned<T: Float>(self, spans: Spans<T>) -> bool {
        match self.format.is_wide::<T>() {
            true => self.run::<F32, T>(spans.first, 0).is_aligned(),
            false => self.run::<T, T>(spans.first, 0).is_aligned(),
        }
    }

    pub(super) fn with(self, alignment: Alignment) -> Self {
        Self { alignment, ..self }
    }

    /// Touches an output ahead of time. A store would otherwise wait for its page to be looked up,
    /// and one to part of a sector for the rest of it.
    pub fn prepare_for_stores<T: Float>(self, spans: Spans<T>) {
        if thread::thread_idx_x() == 0 {
            self.prefetch(spans.first);
        }
        if let Some(fringe) = spans.fringe() {
            self.prefetch(fringe);
        }
    }

    pub(super) fn prefetch<T: Float>(self, span: Span<T>) {
        let bytes = match self.format {
            Format::Wide => F32::BYTES,
            Format::E4m3 | Format::E5m2 => 1,
            _ => T::BYTES,
        };
        for lane in 0..if span.is_scattered() { FRINGE_LANES } else { 1 } {
            if span.counts(lane) {
                global::prefetch(self.address + u64::from(span.column_of(lane)) * bytes as u64);
            }
        }
    }

    fn load_scattered<E: Float, T: Float>(self, span: Span<T>) -> Vector<T> {
        // The compiler would otherwise unpack in the branch that loads, and wait for each load there.
        let bits = |lane| unhoisted(self.element::<E, T>(span, lane).load()[0]);
        Vector::from_fn(|lane| match span.has_lane(lane) {
            true => E::unpack(bits(lane), 0),
            false => 0.0,
        })
    }

    fn store_as<E: Element, T: Float>(self, span: Span<T>, values: Vector<T>) {
        if span.is_scattered() {
            for lane in 0..T::LANES {
                let bits = E::pack(&[values.lane(lane); 4]);
                self.element::<E, T>(span, lane).store([bits; 4]);
            }
        } else {
            for index in 0..T::LANES.div_ceil(E::LANES) {
                self.run::<E, T>(span, index).store(values.pack::<E>(index));
            }
        }
    }

    /// The part of a packed span that is packet number `index` in the type `E`.
    pub(super) fn run<E: Element, T: Float>(self, span: Span<T>, index: usize) -> Run<E> {
        Run {
            len: T::LANES.min(E::LANES),
            is_in_row: self.exists & span.is_whole(),
            alignment: match (span.fit, self.is_vector) {
                (Fit::Unknown, _) => self.alignment,
                (Fit::InStep, true) => Alignment::Straddling,
                (Fit::Matrices, true) => Alignment::Elementwise,
                _ => Alignment::Certain,
            },
            ..self.at(i64::from(span.column) + (index * E::LANES) as i64)
        }
    }

    /// One lane of a scattered span.
    pub(super) fn element<E: Element, T: Float>(self, span: Span<T>, lane: usize) -> Run<E> {
        let first = self.at::<E>(span.column.into());
        let first = Run {
            address: settled(first.address),
            stride: self.stride.wrapping_mul(span.distance().into()),
            ..first
        };
        Run {
            address: first.lane_address(lane),
            is_in_row: self.exists & span.counts(lane),
            ..first
        }
    }

    /// One element that is taken to lie in the row.
    pub(super) fn at<E: Element>(self, column: i64) -> Run<E> {
        let offset = self.stride.wrapping_mul(column * E::BYTES as i64);
        Run {
            address: self.address.wrapping_add_signed(offset),
            len: 1,
            stride: self.stride,
            is_in_row: true,
            alignment: Alignment::Certain,
            element: PhantomData,
        }
    }
}
