//! Views of operands in device memory.
//!
//! A view does not know its size. It is indexed by rows and spans, which come from the kernel's
//! [`Shape`], and whoever makes a view promises that it covers that shape.

use super::{Indices, Line, Row, Shape, run::Alignment};
use crate::element::{Element, F32, Float};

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
    /// is as aligned as the layout's `framing` and `in_step` say. If the kernel writes to it, its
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

    /// A pin for the format.
    pub(crate) fn stored_as(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// The first row, for an operand that is a vector.
    pub fn vector(&self) -> Line {
        Line {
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
