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

    pub fn rows(&self, operand: Option<impl Into<Matrix>>) -> Rows {
        let Some(matrix) = operand.map(|operand| operand.into().flattened()) else {
            return Rows::ABSENT;
        };
        let slab_stride = match matrix.slabs {
            1 => matrix.row_stride.wrapping_mul(self.rows_per_slab.into()),
            _ => matrix.slab_stride,
        };
        let bytes = |stride: i64| stride.wrapping_mul(matrix.dtype.size() as i64);
        let reach = |count: usize, stride: i64| {
            (count.saturating_sub(1) as u64).wrapping_mul(bytes(stride.max(0)) as u64)
        };
        let reaches = [
            reach(matrix.slabs, matrix.slab_stride),
            reach(matrix.rows, matrix.row_stride),
            reach(matrix.columns, matrix.column_stride),
            matrix.dtype.size() as u64,
        ];
        let end = match matrix.total_rows() {
            0 => 0,
            _ => reaches.into_iter().fold(matrix.address, u64::wrapping_add),
        };
        let format = format(self.element, Some(matrix.dtype));
        // SAFETY: see `new`.
        unsafe {
            Rows::new(
                matrix.address,
                end,
                format,
                bytes(matrix.row_stride),
                bytes(slab_stride),
            )
        }
    }

    /// A matrix of FP8 that is moved, not converted.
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
pub fn slots<const N: usize>(element: DType, operands: [Option<DType>; N]) -> u32 {
    operands
        .map(|dtype| format(element, dtype).slots())
        .iter()
        .sum()
}

/// Whether every row of these operands is a whole number of aligned spans of `lanes` columns.
pub fn all_aligned(lanes: usize, operands: &[Option<Matrix>]) -> bool {
    operands.iter().flatten().all(|matrix| {
        matrix.columns & (lanes - 1) == 0 && rows_start_aligned(lanes, &matrix.flattened())
    })
}

/// How to cut rows into spans, and after how many rows the leader's alignment repeats.
pub fn framing(leader: Matrix, others: &[Option<Matrix>], batch_invariant: bool) -> (Framing, u32) {
    let (lanes, leader) = (16 / leader.dtype.size(), leader.flattened());
    if all_aligned(lanes, &[Some(leader)]) && all_aligned(lanes, others) {
        (Framing::Aligned, 1)
    } else if batch_invariant || leader.column_stride != 1 || rows_start_aligned(lanes, &leader) {
        (Framing::Fixed, 1)
    } else {
        let common_zeros = (leader.row_stride | lanes as i64).trailing_zeros();
        (Framing::Shifted, lanes as u32 >> common_zeros)
    }
}

fn rows_start_aligned(lanes: usize, matrix: &Matrix) -> bool {
    let size = matrix.dtype.size() as u64;
    let strides = ((matrix.row_stride | matrix.slab_stride) as u64).wrapping_mul(size);
    let access = (lanes as u64 * size).min(16);
    matrix.column_stride == 1 && (matrix.address | strides) & (access - 1) == 0
}
