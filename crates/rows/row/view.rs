//! Views of operands in device memory.
//!
//! A view does not know its size. It is indexed by rows and spans, which come from the kernel's
//! [`Domain`](super::Domain), and whoever makes a view promises that it covers that.

use super::{Indices, Line, Row, Shape, run::Alignment};
use crate::{
    Specialiser, Vector,
    element::{E4m3, E5m2, Element, F32, Float},
};
use rowfuse_device::Packet;

/// How an operand is stored, in a kernel whose element type is `T`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Format {
    /// For outputs.
    E4m3,
    E5m2,
    /// An optional operand that was not given. It reads as 0, and drops what is written.
    Absent,
    /// As `T`.
    Native,
    /// As f32, where `T` is narrower.
    Wide,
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

    /// The bytes that [`Line::store_fp8`] writes in this format, in the low end of a packet.
    pub fn fp8_bytes<T: Float>(self, values: Vector<T>) -> Packet {
        match self {
            Format::E4m3 => values.pack::<E4m3>(0),
            _ => values.pack::<E5m2>(0),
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

    /// Whether it has floats that can be read and written, which FP8 cannot.
    fn is_present(&self) -> bool {
        self.format() as u8 > Format::Absent as u8
    }
}

/// A matrix.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Rows {
    address: u64,
    end: u64,
    pub(super) row_stride: i64,
    pub(super) slab_stride: i64,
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
    /// While a kernel has the view, every row of the kernel's domain is live memory in `format`, and
    /// is as aligned as the tiling's `framing` and `in_step` say. If the kernel writes to it, its
    /// elements are distinct from each other, and from those of any other view but at the same row
    /// and column.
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

    pub(super) fn stored_as(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// The same, `bytes` further on.
    pub(super) fn moved(self, bytes: i64) -> Self {
        let address = self.address.wrapping_add_signed(bytes);
        Self { address, ..self }
    }

    pub(super) fn starting_at_row(self, row: u32) -> Self {
        self.moved(self.row_stride.wrapping_mul(row.into()))
    }

    fn first_line(&self) -> Line {
        Line {
            exists: true,
            address: self.address,
            offset: 0,
            end: self.end,
            stride: 1,
            is_vector: true,
            format: self.format,
            alignment: Alignment::Elementwise,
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
            offset: offset as u32,
            alignment: Alignment::Likely,
            is_vector: false,
            exists: row.exists,
            ..self.first_line()
        }
    }
}

/// One value for each column, such as a weight, that serves every row.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct PerColumn(pub(super) Rows);

impl PerColumn {
    pub const ABSENT: Self = Self(Rows::ABSENT);

    /// # Safety
    /// `row` is absent, or its first row is as [`Rows::new`] demands even if the domain has no rows.
    pub unsafe fn new(row: Rows) -> Self {
        Self(row)
    }

    pub fn is_present(&self) -> bool {
        self.0.is_present()
    }

    pub fn line(&self) -> Line {
        self.0.first_line()
    }
}

/// A matrix with a column stride or a list of rows, which [`Rows`] cannot describe.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Gathered {
    rows: Rows,
    indices: Indices,
    column_stride: i64,
    source: Shape,
}

impl Gathered {
    /// Row `i` is row `indices[i]` of `rows`, or row `i` with no indices. The stride is in elements.
    ///
    /// # Safety
    /// `rows` is absent, or covers `source` at this stride, which is as wide as the kernel's domain.
    /// It has a row, unless the domain has none.
    pub unsafe fn new(rows: Rows, source: Shape, column_stride: i64, indices: Indices) -> Self {
        Self {
            rows,
            indices,
            column_stride,
            source,
        }
    }

    /// Whether the row's index is in range.
    pub fn has(&self, row: Row) -> bool {
        self.source_row(row).is_some()
    }

    fn source_row(&self, row: Row) -> Option<Row> {
        let index = self.indices.get(row).unwrap_or(row.index.into());
        ((index as u64) < self.source.rows.into()).then(|| self.source.row(index as u32))
    }
}

impl Source for Gathered {
    fn format(&self) -> Format {
        self.rows.format
    }

    /// The first row stands in for one that is out of range.
    fn line(&self, row: Row) -> Line {
        let source = self.source_row(row);
        Line {
            exists: row.exists,
            stride: self.column_stride,
            ..source.map_or(self.rows.first_line(), |row| self.rows.line(row))
        }
    }
}

impl Specialiser {
    /// The entry takes a matrix to have this format, if it is given one.
    #[inline(always)]
    pub fn format(&mut self, view: &mut Rows, format: impl Into<Option<Format>>) {
        self.fix_some(&mut view.format, format.into());
    }

    /// The same for a vector.
    #[inline(always)]
    pub fn vector_format(&mut self, view: &mut PerColumn, format: impl Into<Option<Format>>) {
        self.format(&mut view.0, format);
    }

    /// The entry takes gathered rows to have the element type, and no gaps if it says `dense`.
    #[inline(always)]
    pub fn gathered(&mut self, view: &mut Gathered, dense: bool) {
        self.format(&mut view.rows, Format::Native);
        self.fix_some(&mut view.column_stride, dense.then_some(1));
    }
}
