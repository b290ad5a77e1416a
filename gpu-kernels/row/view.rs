//! Views of operands in device memory.
//!
//! A view does not know its size. It is indexed by rows and spans, which come from the kernel's
//! [`Shape`], and whoever makes a view promises that it covers that shape.

use super::{Indices, Row, Shape, Span, run::Run};
use crate::{
    device::{Packet, Route, global},
    element::{E4m3, E5m2, Element, F32, Float},
    vector::Vector,
};
use core::marker::PhantomData;

/// How an operand is stored, in a kernel whose element type is `T`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Format {
    /// An optional operand that was not given. It reads as 0, and drops what is written.
    Absent,
    /// As `T`.
    Native,
    /// As f32, where `T` is narrower.
    Wide,
    /// For outputs.
    E4m3,
    E5m2,
}

impl Format {
    /// The slots of shared memory that a span fills.
    pub fn slots(self) -> u32 {
        match self {
            Self::Absent => 0,
            Self::Wide => 2,
            _ => 1,
        }
    }

    pub(crate) fn is_wide<T: Float>(self) -> bool {
        T::BYTES < F32::BYTES && self == Self::Wide
    }
}

/// Something that has a [`Line`] for each row.
pub trait Source: Copy {
    fn format(&self) -> Format;
    fn line(&self, row: Row) -> Line;

    fn is_present(&self) -> bool {
        self.format() != Format::Absent
    }
}

/// A matrix. With both strides 0 it is a vector, such as a weight, that serves every row.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Rows {
    address: u64,
    end: u64,
    row_stride: i64,
    slab_stride: i64,
    format: Format,
}

impl Rows {
    pub const ABSENT: Self = Self {
        address: 0,
        end: 0,
        row_stride: 0,
        slab_stride: 0,
        format: Format::Absent,
    };

    /// The strides are in bytes, and `end` is the address past the matrix's highest byte.
    ///
    /// # Safety
    /// While a kernel has the view, every row of the kernel's shape is live memory in `format`, and
    /// is aligned if the kernel's framing says so. If the kernel writes to it, its elements are
    /// distinct from each other, and from those of any other view but at the same row and column.
    pub unsafe fn new(
        address: u64,
        end: u64,
        format: Format,
        row_stride: i64,
        slab_stride: i64,
    ) -> Self {
        Self {
            address,
            end,
            row_stride,
            slab_stride,
            format,
        }
    }

    /// A pin for the format.
    pub(crate) fn stored_as(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// The first row, for an operand that is a vector.
    pub fn vector(&self) -> Line {
        Line {
            address: self.address,
            end: self.end,
            stride: 1,
            format: self.format,
        }
    }
}

impl Source for Rows {
    fn format(&self) -> Format {
        self.format
    }

    fn line(&self, row: Row) -> Line {
        let in_slab = self.row_stride.wrapping_mul(row.in_slab.into());
        let offset = self
            .slab_stride
            .wrapping_mul(row.slab.into())
            .wrapping_add(in_slab);
        Line {
            address: self.address.wrapping_add_signed(offset),
            ..self.vector()
        }
    }
}

/// How to compute the addresses of a matrix that [`Rows`] alone cannot describe.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Gather {
    indices: Indices,
    column_stride: i64,
    source: Shape,
}

impl Gather {
    /// Row `i` is row `indices[i]` of `source`, or row `i` with no indices. The stride is in
    /// elements.
    ///
    /// # Safety
    /// The matrix that this is used with covers `source` at this stride. It has a row, unless the
    /// kernel has none.
    pub unsafe fn new(source: Shape, column_stride: i64, indices: Indices) -> Self {
        Self {
            indices,
            column_stride,
            source,
        }
    }

    pub fn from(self, rows: Rows) -> Gathered {
        Gathered(self, rows)
    }

    /// A pin for rows with no gaps.
    pub(crate) fn dense(self) -> Self {
        Self {
            column_stride: 1,
            ..self
        }
    }

    /// The row of the source, unless its index is out of range.
    pub fn source_row(&self, row: Row) -> Option<Row> {
        let index = self.indices.get(row).unwrap_or(row.index.into());
        ((index as u64) < self.source.rows.into()).then(|| self.source.row(index as u32))
    }
}

#[derive(Clone, Copy)]
pub struct Gathered(Gather, Rows);

impl Source for Gathered {
    fn format(&self) -> Format {
        self.1.format
    }

    /// The first row stands in for one that is out of range.
    fn line(&self, row: Row) -> Line {
        let Self(gather, rows) = self;
        let line = gather
            .source_row(row)
            .map_or(rows.vector(), |row| rows.line(row));
        Line {
            stride: gather.column_stride,
            ..line
        }
    }
}

/// One row of an operand.
#[derive(Clone, Copy)]
pub struct Line {
    pub(super) address: u64,
    end: u64,
    stride: i64,
    format: Format,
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
    /// Lanes outside the row hold nothing of use.
    pub fn load<T: Float>(self, span: Span<T>) -> Vector<T> {
        if !self.is_present() {
            Vector::splat(0.0)
        } else if self.format.is_wide::<T>() {
            Vector::unpack_wide(|index| self.run::<F32, T>(span, index).load())
        } else {
            Vector::unpack(self.run::<T, T>(span, 0).load())
        }
    }

    /// Rounds to the line's format. Lanes outside the row are dropped.
    pub fn store<T: Float>(self, span: Span<T>, values: Vector<T>) {
        if self.format.is_wide::<T>() {
            self.store_as::<F32, T>(span, values);
        } else if self.is_present() {
            self.store_as::<T, T>(span, values);
        }
    }

    /// The bytes that [`Self::store_fp8`] would write, in the low end of a packet.
    pub fn fp8_bytes<T: Float>(self, values: Vector<T>) -> Packet {
        match self.format {
            Format::E4m3 => values.pack::<E4m3>(0),
            _ => values.pack::<E5m2>(0),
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
    pub fn get<T: Float>(self, shape: &Shape, column: u32) -> Option<f32> {
        let address = |bytes| self.address + u64::from(column) * bytes;
        // SAFETY: the column lies within the line.
        (self.is_present() && column < shape.columns).then(|| unsafe {
            match T::BYTES == F32::BYTES || self.format == Format::Wide {
                true => F32::unpack(global::load::<4>(address(4))[0], 0),
                false => T::unpack(global::load::<2>(address(2))[0], 0),
            }
        })
    }

    /// Sixteen bytes of a line of FP8 that is `columns` long, as they are.
    pub(crate) fn load_bytes(self, column: u32, columns: u32, aligned: bool) -> Packet {
        self.run_at::<E4m3>(column as i32, columns, 16, aligned)
            .load()
    }

    pub(crate) fn store_bytes(self, column: u32, columns: u32, aligned: bool, bytes: Packet) {
        self.run_at::<E4m3>(column as i32, columns, 16, aligned)
            .store(bytes);
    }

    /// # Safety
    /// As for [`Run::fetch`], for each slot that the format fills.
    pub(super) unsafe fn fetch<T: Float>(self, span: Span<T>, slots: [u32; 2], route: Route) {
        // SAFETY: the caller vouches for the slots.
        unsafe {
            if self.format.is_wide::<T>() {
                // The two packets are the halves of one 32-byte sector.
                self.run::<F32, T>(span, 0)
                    .fetch(slots[0], Route::ThroughL1);
                self.run::<F32, T>(span, 1)
                    .fetch(slots[1], Route::ThroughL1);
            } else {
                self.run::<T, T>(span, 0).fetch(slots[0], route);
            }
        }
    }

    pub(super) fn prefetch<T: Float>(self, span: Span<T>) {
        let bytes = if self.format.is_wide::<T>() {
            F32::BYTES
        } else {
            T::BYTES
        };
        if span.touches_row() {
            global::prefetch(self.address + span.column.max(0) as u64 * bytes as u64);
        }
    }

    fn store_as<E: Element, T: Float>(self, span: Span<T>, values: Vector<T>) {
        for index in 0..T::LANES.div_ceil(E::LANES) {
            self.run::<E, T>(span, index).store(values.pack::<E>(index));
        }
    }

    /// The part of a span that is packet number `index` in the type `E`.
    fn run<E: Element, T: Float>(self, span: Span<T>, index: usize) -> Run<E> {
        let column = span.column + (index * E::LANES) as i32;
        self.run_at(column, span.columns, T::LANES.min(E::LANES), span.aligned)
    }

    fn run_at<E: Element>(self, column: i32, columns: u32, len: usize, aligned: bool) -> Run<E> {
        Run {
            row: self.address,
            end: self.end,
            column,
            columns,
            len,
            stride: self.stride,
            aligned,
            element: PhantomData,
        }
    }
}
