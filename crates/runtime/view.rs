//! Borrowed parts of a buffer.

use crate::{Array, Buffer, DType, Device, Element, Error, Matrix, Result};
use std::{marker::PhantomData, ops::Range};

/// Where the elements of a view lie in a buffer. Strides count elements, and may be negative.
///
/// `[rows, columns]` converts to rows with no gaps, and a range to one row of those elements.
///
/// ```
/// # use rowfuse_runtime::Layout;
/// // The keys in a buffer of 10 tokens, each with 4 heads of 64 for each of Q, K and V.
/// let keys = Layout::new(4, 64).with_offset(4 * 64).with_slabs(10, 3 * 4 * 64);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Layout {
    offset: usize,
    /// Its address and type are filled in by the buffer.
    shape: Matrix,
}

impl Layout {
    /// Rows with no gap between them, from the start of the buffer.
    #[inline]
    pub fn new(rows: usize, columns: usize) -> Self {
        let shape = Matrix::new(0, DType::U8, rows, columns);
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

    /// Sets the distance from one element of a row to the next. Few operands may have one other than 1.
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

    /// Repeats the slabs `batches` times, `batch_stride` elements apart. Only the operands of a rotation
    /// may need this third stride, for heads that do not lie token by token.
    pub fn with_batches(self, batches: usize, batch_stride: i64) -> Self {
        let shape = self.shape.with_batches(batches, batch_stride);
        Self { shape, ..self }
    }

    /// The indices from the lowest element to the highest, unless they are far outside any buffer.
    #[inline(always)]
    fn span(&self) -> Option<Range<i64>> {
        let first = i64::try_from(self.offset).ok()?;
        if self.shape.is_empty() {
            return Some(first..first);
        }
        let [lowest, highest] = self.shape.extremes()?;
        Some(first + lowest..first.checked_add(highest)?.checked_add(1)?)
    }
}

#[cold]
fn out_of_bounds(span: Option<Range<i64>>, len: usize) -> Error {
    let reason = match span {
        Some(span) => format!("it spans elements {span:?} of a buffer of {len}"),
        None => format!("it spans elements far outside a buffer of {len}"),
    };
    Error::invalid("layout", reason)
}

impl From<[usize; 2]> for Layout {
    #[inline]
    fn from([rows, columns]: [usize; 2]) -> Self {
        Self::new(rows, columns)
    }
}

impl From<Range<usize>> for Layout {
    #[inline]
    fn from(range: Range<usize>) -> Self {
        Self::new(1, range.len()).with_offset(range.start)
    }
}

/// Elements of a buffer that an operation reads. It comes from [`Buffer::view`].
///
/// Where an operand is a list, such as a weight, `&buffer` stands for a view of all of it.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T> {
    matrix: Matrix,
    device: &'a Device,
    element: PhantomData<T>,
}

/// Elements of a buffer that an operation writes. It comes from [`Buffer::view_mut`].
///
/// Where an operand is a list, such as `rstd`, `&mut buffer` stands for a view of all of it.
/// Nothing else can use the buffer while the view lives:
///
/// ```compile_fail,E0502
/// # use rowfuse_runtime::{Buffer, Result};
/// # fn alias(mut x: Buffer<f32>) -> Result<()> {
/// let both = (x.view([2, 4])?, x.view_mut([2, 4])?);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct ViewMut<'a, T>(View<'a, T>);

impl<T: Element> Buffer<T> {
    /// Borrows elements as an input. It fails if any of them lies outside the buffer.
    #[inline(always)]
    pub fn view(&self, layout: impl Into<Layout>) -> Result<View<'_, T>> {
        let layout = layout.into();
        match layout.span() {
            Some(span) if span.start >= 0 && span.end as u64 <= self.len() as u64 => {
                Ok(View::within(self, layout))
            }
            span => Err(out_of_bounds(span, self.len())),
        }
    }

    /// Borrows elements as an output. It fails if any of them lies outside the buffer.
    #[inline(always)]
    pub fn view_mut(&mut self, layout: impl Into<Layout>) -> Result<ViewMut<'_, T>> {
        self.view(layout).map(ViewMut)
    }
}

impl<'a, T> View<'a, T> {
    /// The elements as an operand of the raw interface.
    #[inline]
    pub fn as_raw(&self) -> Matrix {
        self.matrix
    }

    /// The device that holds them.
    #[inline]
    pub fn device(&self) -> &'a Device {
        self.device
    }
}

/// The elements stay borrowed for as long.
impl<'a, T> From<ViewMut<'a, T>> for View<'a, T> {
    fn from(view: ViewMut<'a, T>) -> Self {
        view.0
    }
}

impl<'a, T: Element> View<'a, T> {
    /// `layout` must lie within `buffer`.
    fn within(buffer: &'a Buffer<T>, layout: Layout) -> Self {
        let matrix = Matrix {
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
    #[inline(always)]
    pub fn as_array(&self) -> Option<Array> {
        let mut len = usize::from(!self.matrix.is_empty());
        for (count, stride) in self.matrix.axes() {
            if len > 0 && count > 1 && stride != len as i64 {
                return None;
            }
            len *= count;
        }
        Some(Array::new(self.matrix.address, T::DTYPE, len))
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
