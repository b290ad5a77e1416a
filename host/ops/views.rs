//! Turns checked operands into the kernels' views, and finds how well they are aligned.

use crate::{
    DType,
    raw::{Array, Matrix},
};
use gpu_kernels::row::{Format, Framing, Indices, Rows, Scalars, Shape};

/// Makes the views of one kernel.
pub struct Views {
    element: DType,
    rows_per_slab: u32,
}

impl Views {
    /// # Safety
    /// Every operand that these views are made of is live, and has been checked against `shape`.
    pub unsafe fn new(element: DType, shape: &Shape) -> Self {
        Self {
            element,
            rows_per_slab: shape.slabs.rows(),
        }
    }

    #[inline(always)]
    pub fn rows(&self, operand: Option<impl Into<Matrix>>) -> Rows {
        let Some(matrix) = operand.map(|operand| operand.into().flattened()) else {
            return Rows::ABSENT;
        };
        let slab_stride = match matrix.slabs {
            1 => matrix.row_stride.wrapping_mul(self.rows_per_slab.into()),
            _ => matrix.slab_stride,
        };
        let size = matrix.dtype.size() as i64;
        let mut len = 1i64;
        for (count, stride) in matrix.axes() {
            len = len.wrapping_add((count as i64 - 1).wrapping_mul(stride.max(0)));
        }
        let end = match matrix.is_empty() {
            true => 0,
            false => matrix.address.wrapping_add_signed(len.wrapping_mul(size)),
        };
        let format = format(self.element, Some(matrix.dtype));
        // SAFETY: see `new`.
        unsafe {
            Rows::new(
                matrix.address,
                end,
                format,
                matrix.row_stride.wrapping_mul(size),
                slab_stride.wrapping_mul(size),
            )
        }
    }

    /// A matrix of FP8 that is moved, not converted.
    #[inline(always)]
    pub fn bytes(&self, matrix: Option<Matrix>) -> Rows {
        let element = matrix.map_or(self.element, |matrix| matrix.dtype);
        Self { element, ..*self }.rows(matrix)
    }

    pub fn per_row(&self, array: Option<Array>) -> Scalars {
        // SAFETY: see `new`.
        array.map_or(Scalars::ABSENT, |array| unsafe {
            Scalars::per_row(array.address)
        })
    }

    pub fn single(&self, array: Option<Array>) -> Scalars {
        // SAFETY: see `new`.
        array.map_or(Scalars::ABSENT, |array| unsafe {
            Scalars::single(array.address)
        })
    }

    pub fn indices(&self, array: Option<Array>) -> Indices {
        // SAFETY: see `new`.
        array.map_or(Indices::ABSENT, |array| unsafe {
            Indices::new(array.address, array.dtype == DType::I64)
        })
    }
}

pub fn format(element: DType, operand: Option<DType>) -> Format {
    match operand {
        None => Format::Absent,
        Some(dtype) if dtype == element => Format::Native,
        Some(DType::E4M3) => Format::E4m3,
        Some(DType::E5M2) => Format::E5m2,
        Some(_) => Format::Wide,
    }
}

/// No offset is -0, the one value whose addition changes no weight, so that the entries that leave
/// the addition out give the same bits.
pub fn weight_offset(offset: f32) -> f32 {
    if offset == 0.0 { -0.0 } else { offset }
}

/// The slots of shared memory that one span of each of these operands takes.
#[inline(always)]
pub fn slots<const N: usize>(element: DType, operands: [Option<DType>; N]) -> u32 {
    let formats = operands.into_iter().map(|dtype| format(element, dtype));
    formats.map(Format::slots).sum()
}

/// Whether every row of these operands is a whole number of aligned spans of `lanes` columns.
#[inline(always)]
pub fn all_aligned(lanes: usize, operands: &[Option<Matrix>]) -> bool {
    operands
        .iter()
        .flatten()
        .all(|matrix| is_aligned(lanes, matrix))
}

#[inline(always)]
fn is_aligned(lanes: usize, matrix: &Matrix) -> bool {
    matrix.columns & (lanes - 1) == 0 && rows_start_aligned(lanes, &matrix.flattened())
}

/// How to cut rows into spans, and after how many rows the leader's alignment repeats.
#[inline(always)]
pub fn framing(leader: Matrix, others: &[Option<Matrix>], batch_invariant: bool) -> (Framing, u32) {
    let (lanes, leader) = (16 / leader.dtype.size(), leader.flattened());
    if is_aligned(lanes, &leader) && all_aligned(lanes, others) {
        (Framing::Aligned, 1)
    } else if batch_invariant || leader.column_stride != 1 || rows_start_aligned(lanes, &leader) {
        (Framing::Fixed, 1)
    } else {
        let common_zeros = (leader.row_stride | lanes as i64).trailing_zeros();
        (Framing::Shifted, lanes as u32 >> common_zeros)
    }
}

#[inline(always)]
fn rows_start_aligned(lanes: usize, matrix: &Matrix) -> bool {
    let size = matrix.dtype.size() as u64;
    let strides = ((matrix.row_stride | matrix.slab_stride) as u64).wrapping_mul(size);
    let access = (lanes as u64 * size).min(16);
    matrix.column_stride == 1 && (matrix.address | strides) & (access - 1) == 0
}
