//! Turns checked operands into the kernels' views.

use crate::Problem;
use rowfuse_rows::{
    Domain, Format, Indices, Number, NumberType, PerColumn, Precision, Rows, Scalars, Shape,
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
            self.strided(matrix)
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
    fn strided(&self, matrix: &Matrix) -> [i64; 3] {
        let matrix = matrix.flattened();
        let slab_stride = match matrix.slabs {
            1 => matrix
                .row_stride
                .wrapping_mul(self.shape.slabs.rows().into()),
            _ => matrix.slab_stride,
        };
        let extremes = matrix.extremes().filter(|_| !matrix.is_empty());
        let len = extremes.map_or(0, |[_, highest]| highest + 1);
        [matrix.row_stride, slab_stride, len]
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
