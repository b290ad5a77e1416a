//! Borrowed parts of a buffer.

use crate::{Buffer, DType, Device, Element, Error, Result, raw};
use std::{marker::PhantomData, ops::Range};

/// Where the elements of a view lie in a buffer. Strides count elements, and may be negative.
///
/// `[rows, columns]` converts to rows with no gaps, and a range to one row of those elements.
///
/// ```
/// # use rowfuse::Layout;
/// // The keys in a buffer of 10 tokens, each with 4 heads of 64 for each of Q, K and V.
/// let keys = Layout::new(4, 64).with_offset(4 * 64).with_slabs(10, 3 * 4 * 64);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Layout {
    offset: usize,
    /// Its address and type are filled in by the buffer.
    shape: raw::Matrix,
}

impl Layout {
    /// Rows with no gap between them, from the start of the buffer.
    pub fn new(rows: usize, columns: usize) -> Self {
        let shape = raw::Matrix::new(0, DType::U8, rows, columns);
        Self { offset: 0, shape }
    }

    /// Sets the index in the buffer of the first element of the first row.
    pub fn with_offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Sets the distance from one row to the next.
    pub fn with_row_stride(self, row_stride: i64) -> Self {
        let shape = self.shape.with_row_stride(row_stride);
        Self { shape, ..self }
    }

    /// Sets the distance from one element of a row to the next. Only the `x` of a norm's forward
    /// may have one other than 1.
    pub fn with_column_stride(self, column_stride: i64) -> Self {
        let shape = self.shape.with_column_stride(column_stride);
        Self { shape, ..self }
    }

    /// Repeats the rows `slabs` times, `slab_stride` elements apart. An operation sees the rows of
    /// all slabs in order.
    pub fn with_slabs(self, slabs: usize, slab_stride: i64) -> Self {
        let shape = self.shape.with_slabs(slabs, slab_stride);
        Self { shape, ..self }
    }

    /// The indices from the lowest element to the highest. The sums saturate far outside any buffer.
    fn span(&self) -> Range<i128> {
        let first = self.offset as i128;
        let mut span = first..first + 1;
        for (count, stride) in axes(&self.shape) {
            if count == 0 {
                return first..first;
            }
            let reach = (count as i128 - 1) * i128::from(stride);
            span.start = span.start.saturating_add(reach.min(0));
            span.end = span.end.saturating_add(reach.max(0));
        }
        span
    }
}

impl From<[usize; 2]> for Layout {
    fn from([rows, columns]: [usize; 2]) -> Self {
        Self::new(rows, columns)
    }
}

impl From<Range<usize>> for Layout {
    fn from(range: Range<usize>) -> Self {
        Self::new(1, range.len()).with_offset(range.start)
    }
}

/// The count and the stride of each axis, the innermost first.
fn axes(matrix: &raw::Matrix) -> [(usize, i64); 3] {
    [
        (matrix.columns, matrix.column_stride),
        (matrix.rows, matrix.row_stride),
        (matrix.slabs, matrix.slab_stride),
    ]
}

/// Elements of a buffer that an operation reads. It comes from [`Buffer::view`].
///
/// Where an operand is a list, such as a weight, `&buffer` stands for a view of all of it.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T> {
    pub(super) matrix: raw::Matrix,
    pub(super) device: &'a Device,
    element: PhantomData<T>,
}

/// Elements of a buffer that an operation writes. It comes from [`Buffer::view_mut`].
///
/// Where an operand is a list, such as `rstd`, `&mut buffer` stands for a view of all of it.
/// Nothing else can use the buffer while the view lives:
///
/// ```compile_fail,E0502
/// # use rowfuse::{Buffer, Norm, NormForward, Result};
/// # fn alias(mut x: Buffer<f32>) -> Result<()> {
/// NormForward::new(Norm::Rms, x.view([2, 4])?, x.view_mut([2, 4])?, 1e-6);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct ViewMut<'a, T>(pub(super) View<'a, T>);

impl<T: Element> Buffer<T> {
    /// Borrows elements as an input. It fails if any of them lies outside the buffer.
    pub fn view(&self, layout: impl Into<Layout>) -> Result<View<'_, T>> {
        let layout = layout.into();
        let (span, len) = (layout.span(), self.len());
        if span.start < 0 || span.end > len as i128 {
            let reason = format!("it spans elements {span:?} of a buffer of {len}");
            return Err(Error::invalid("layout", reason));
        }
        Ok(View::within(self, layout))
    }

    /// Borrows elements as an output. It fails if any of them lies outside the buffer.
    pub fn view_mut(&mut self, layout: impl Into<Layout>) -> Result<ViewMut<'_, T>> {
        self.view(layout).map(ViewMut)
    }
}

impl<'a, T: Element> View<'a, T> {
    /// `layout` must lie within `buffer`.
    fn within(buffer: &'a Buffer<T>, layout: Layout) -> Self {
        let matrix = raw::Matrix {
            address: buffer.as_raw().address + (layout.offset * size_of::<T>()) as u64,
            dtype: T::DTYPE,
            ..layout.shape
        };
        Self {
            matrix,
            device: buffer.device(),
            element: PhantomData,
        }
    }

    /// The elements as a list, if they are consecutive and in order.
    pub(super) fn as_array(&self) -> Option<raw::Array> {
        let axes = axes(&self.matrix);
        let mut len = usize::from(axes.iter().all(|&(count, _)| count > 0));
        for (count, stride) in axes {
            if len > 0 && count > 1 && stride != len as i64 {
                return None;
            }
            len *= count;
        }
        Some(raw::Array::new(self.matrix.address, T::DTYPE, len))
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for View<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self::within(buffer, Layout::new(1, buffer.len()))
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for ViewMut<'a, T> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self(View::from(&*buffer))
    }
}
