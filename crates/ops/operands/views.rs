//! Turns checked operands into the kernels' views.

use crate::{Problem, all_aligned};
use rowfuse_rows::{
    Alternating, BlockScales, Domain, Format, Indices, Nested, Number, NumberType, PerColumn,
    PerSection, Precision, Rows, Scalars, Shape, Slabs, Strided,
};
use rowfuse_runtime::{Array, DType, Matrix};

/// Makes the views of one problem. They reach a kernel only through an unsafe launch, whose caller
/// vouches that each was made of a checked operand, by the method that suits its extent.
#[derive(Clone, Copy)]
pub struct Views {
    element: DType,
    shape: Shape,
}

impl Views {
    #[inline]
    pub(crate) fn new(problem: &Problem) -> Self {
        Self {
            element: problem.dtype,
            shape: problem.shape,
        }
    }

    #[inline]
    pub fn precision(&self) -> Precision {
        precision(self.element).expect("a problem's elements are floats")
    }

    #[inline]
    pub fn domain(&self) -> Domain {
        // SAFETY: see the type.
        unsafe { Domain::new(self.shape, self.precision()) }
    }

    #[inline(always)]
    pub fn rows(&self, matrix: impl Into<Option<Matrix>>) -> Rows {
        matrix
            .into()
            .map_or(Rows::ABSENT, |matrix| self.rows_of(&matrix))
    }

    #[inline(always)]
    pub fn per_column(&self, array: impl Into<Option<Array>>) -> PerColumn {
        // SAFETY: see the type.
        unsafe { PerColumn::new(self.rows(array.into().map(Matrix::from))) }
    }

    /// A kernel has more views than the CPU has registers, so inlined copies would only spill.
    #[inline(never)]
    fn rows_of(&self, matrix: &Matrix) -> Rows {
        let [row_stride, slab_stride, len] = if matrix.is_dense() {
            let row_stride = matrix.row_stride * i64::from(matrix.rows > 1);
            let len = matrix.rows * matrix.columns;
            [
                row_stride,
                row_stride * i64::from(self.shape.slabs.rows()),
                len as i64,
            ]
        } else {
            self.strides(matrix)
        };
        let size = matrix.dtype.size() as i64;
        let end = match len {
            0 => 0,
            _ => matrix.address.wrapping_add_signed(len.wrapping_mul(size)),
        };
        let format = format(self.element, Some(matrix.dtype));
        // SAFETY: see the type.
        unsafe {
            Rows::new(
                matrix.address,
                end,
                format,
                row_stride.wrapping_mul(size),
                slab_stride.wrapping_mul(size),
            )
        }
    }

    /// The strides of the rows and of the slabs, and the elements from the first to the highest.
    #[cold]
    fn strides(&self, matrix: &Matrix) -> [i64; 3] {
        let matrix = matrix.flattened();
        let slab_stride = match matrix.slabs {
            1 => matrix
                .row_stride
                .wrapping_mul(self.shape.slabs.rows().into()),
            _ => matrix.slab_stride,
        };
        [matrix.row_stride, slab_stride, Self::reach(&matrix)]
    }

    fn reach(matrix: &Matrix) -> i64 {
        let extremes = matrix.extremes().filter(|_| !matrix.is_empty());
        extremes.map_or(0, |[_, highest]| highest.saturating_add(1))
    }

    /// For an operand that may skip columns.
    pub fn strided(&self, matrix: impl Into<Option<Matrix>>) -> Strided {
        let matrix = matrix.into();
        let column_stride = matrix.map_or(1, |it| it.flattened().column_stride);
        // SAFETY: see the type.
        unsafe { Strided::new(self.rows(matrix), column_stride) }
    }

    /// Both operands as one view, if they are the even and the odd columns of aligned rows.
    pub fn alternating(&self, even: Matrix, odd: Matrix) -> Option<Alternating> {
        let (even, size) = (even.flattened(), even.dtype.size());
        let mut whole = even.with_column_stride(1);
        whole.columns = 2 * even.columns;
        let mut beside = even;
        beside.address = even.address.wrapping_add(size as u64);
        let suits = even.column_stride == 2
            && odd.flattened() == beside
            && all_aligned(32 / size, [Some(whole)]);
        // SAFETY: see the type.
        suits.then(|| unsafe { Alternating::new(self.rows(whole)) })
    }

    /// For a table, or an operand that may be nested. It is repeated until it has `rows`, unless it
    /// has batches.
    pub fn nested(&self, matrix: impl Into<Option<Matrix>>, rows: usize) -> Nested {
        let Some(matrix) = matrix.into().map(Matrix::flattened) else {
            return Nested::ABSENT;
        };
        let size = matrix.dtype.size() as i64;
        let [_, levels @ ..] = matrix.axes();
        let [row_stride, slab_stride, batch_stride] = levels.map(|(_, it)| it.wrapping_mul(size));
        let sizes = [matrix.rows, matrix.slabs].map(|it| Slabs::of(it.max(1) as u32));
        let format = format(self.element, Some(matrix.dtype));
        let end = (matrix.address).wrapping_add_signed(Self::reach(&matrix).wrapping_mul(size));
        // SAFETY: see the type.
        unsafe {
            let batch = Rows::new(matrix.address, end, format, row_stride, slab_stride);
            Nested::new(batch, sizes, batch_stride, rows as u32)
        }
    }

    /// For an output with a row for each section, which are evenly spaced.
    pub fn per_section(&self, matrix: impl Into<Option<Matrix>>) -> PerSection {
        // SAFETY: see the type.
        unsafe { PerSection::new(self.rows(matrix)) }
    }

    pub fn block_scales(&self, array: impl Into<Option<Array>>) -> BlockScales {
        // SAFETY: see the type.
        array.into().map_or(BlockScales::ABSENT, |array| unsafe {
            BlockScales::new(array.address, self.shape.rows)
        })
    }

    /// A matrix of FP8 that is moved, not converted.
    #[inline(always)]
    pub fn bytes(&self, matrix: impl Into<Option<Matrix>>) -> Rows {
        let matrix = matrix.into();
        let element = matrix.map_or(self.element, |matrix| matrix.dtype);
        Self { element, ..*self }.rows(matrix)
    }

    pub fn per_row(&self, array: impl Into<Option<Array>>) -> Scalars {
        // SAFETY: see the type.
        array.into().map_or(Scalars::ABSENT, |array| unsafe {
            Scalars::per_row(array.address)
        })
    }

    pub fn single(&self, array: impl Into<Option<Array>>) -> Scalars {
        // SAFETY: see the type.
        array.into().map_or(Scalars::ABSENT, |array| unsafe {
            Scalars::single(array.address)
        })
    }

    pub fn number(&self, array: impl Into<Option<Array>>) -> Number {
        array.into().map_or(Number::ABSENT, |array| {
            let stored_as = match array.dtype {
                DType::F32 => NumberType::F32,
                DType::I32 => NumberType::I32,
                DType::I64 => NumberType::I64,
                _ => NumberType::Narrow,
            };
            // SAFETY: see the type.
            unsafe { Number::new(array.address, stored_as) }
        })
    }

    pub fn indices(&self, array: impl Into<Option<Array>>) -> Indices {
        // SAFETY: see the type.
        array.into().map_or(Indices::ABSENT, |array| unsafe {
            Indices::new(array.address, array.dtype == DType::I64)
        })
    }
}

#[inline(always)]
pub fn format(element: DType, operand: Option<DType>) -> Format {
    match operand {
        None => Format::Absent,
        Some(dtype) if dtype == element => Format::Native,
        Some(DType::E4M3) => Format::E4m3,
        Some(DType::E5M2) => Format::E5m2,
        Some(_) => Format::Wide,
    }
}

#[inline(always)]
pub fn precision(dtype: DType) -> Option<Precision> {
    match dtype {
        DType::F32 => Some(Precision::F32),
        DType::F16 => Some(Precision::F16),
        DType::Bf16 => Some(Precision::Bf16),
        _ => None,
    }
}
