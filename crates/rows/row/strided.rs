//! Views of matrices whose columns are not neighbours.

use super::{Format, Line, Row, Rows, Source, Span, span::Fit};
use crate::{Float, Specialiser, Vector};

/// A matrix with any column stride. Unless that is 1, each element is an access of its own.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Strided {
    rows: Rows,
    column_stride: i64,
}

impl Strided {
    /// # Safety
    /// `rows` is as [`Rows::new`] demands at this stride, which is in elements.
    pub unsafe fn new(rows: Rows, column_stride: i64) -> Self {
        Self {
            rows,
            column_stride,
        }
    }
}

impl Source for Strided {
    fn format(&self) -> Format {
        self.rows.format()
    }

    fn line(&self, row: Row) -> Line {
        Line {
            stride: self.column_stride,
            ..self.rows.line(row)
        }
    }
}

/// Two matrices that are the even and the odd columns of one. They move together, 16 bytes at a time.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Alternating(Rows);

impl Alternating {
    pub const ABSENT: Self = Self(Rows::ABSENT);

    /// # Safety
    /// `both` is as [`Rows::new`] demands for twice the domain's columns. It has the element type, and its
    /// rows are aligned pairs of packets. The spans start at column 0, and so leave no fringe.
    pub unsafe fn new(both: Rows) -> Self {
        Self(both)
    }

    pub fn is_present(&self) -> bool {
        self.0.is_present()
    }

    /// The span of the even columns, and that of the odd ones.
    pub fn load<T: Float>(&self, row: Row, span: Span<T>) -> [Vector<T>; 2] {
        let halves = stretch(span).map(|half| self.0.line(row).load(half));
        let at = |place: usize| halves[place / T::LANES].lane(place % T::LANES);
        [0, 1].map(|side| Vector::from_fn(|lane| at(2 * lane + side)))
    }

    pub fn store<T: Float>(&self, row: Row, span: Span<T>, sides: [Vector<T>; 2]) {
        let at = |place: usize| sides[place % 2].lane(place / 2);
        for half in 0..2 {
            let values = Vector::from_fn(|lane| at(half * T::LANES + lane));
            self.0.line(row).store(stretch(span)[half], values);
        }
    }
}

/// The two packets that hold a span of both matrices.
fn stretch<T: Float>(span: Span<T>) -> [Span<T>; 2] {
    [0, T::LANES as i32].map(|half| Span {
        row_exists: !span.is_scattered() && span.is_whole(),
        fit: Fit::Aligned,
        ..Span::packed(span.column.wrapping_mul(2).wrapping_add(half), u32::MAX)
    })
}

impl Specialiser {
    /// The entry takes the matrix to have this format, and no gaps if it says `dense`.
    #[inline(always)]
    pub fn strided(&mut self, view: &mut Strided, format: impl Into<Option<Format>>, dense: bool) {
        self.format(&mut view.rows, format);
        self.fix_some(&mut view.column_stride, dense.then_some(1));
    }

    /// The entry takes the two matrices to be present or absent, if it says which.
    #[inline(always)]
    pub fn alternating(&mut self, view: &mut Alternating, is_present: Option<bool>) {
        let format = |is_present| match is_present {
            true => Format::Native,
            false => Format::Absent,
        };
        self.format(&mut view.0, is_present.map(format));
    }
}
