//! Turns checked operands into the kernels' views, and finds how well they are aligned.

use super::Operand;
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
    pub fn rows(&self, operand: Option<&impl Operand>) -> Rows {
        match operand {
            Some(operand) => self.rows_of(operand),
            None => Rows::ABSENT,
        }
    }

    /// A kernel has more views than the CPU has registers, so inlined copies would only spill.
    #[inline(never)]
    fn rows_of(&self, operand: &impl Operand) -> Rows {
        let matrix = operand.matrix();
        let [row_stride, slab_stride, len] = if matrix.is_dense() {
            let row_stride = matrix.row_stride * i64::from(matrix.rows > 1);
            let len = matrix.rows * matrix.columns;
            [
                row_stride,
                row_stride * i64::from(self.rows_per_slab),
                len as i64,
            ]
        } else {
            self.strided(operand)
        };
        let size = matrix.dtype.size() as i64;
        let end = match len {
            0 => 0,
            _ => matrix.address.wrapping_add_signed(len.wrapping_mul(size)),
        };
        let format = format(self.element, Some(matrix.dtype));
        // SAFETY: see `new`.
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
    fn strided(&self, operand: &dyn Operand) -> [i64; 3] {
        let matrix = operand.matrix().flattened();
        let slab_stride = match matrix.slabs {
            1 => matrix.row_stride.wrapping_mul(self.rows_per_slab.into()),
            _ => matrix.slab_stride,
        };
        let extremes = matrix.extremes().filter(|_| !matrix.is_empty());
        let len = extremes.map_or(0, |[_, highest]| highest + 1);
        [matrix.row_stride, slab_stride, len]
    }

    /// A matrix of FP8 that is moved, not converted.
    #[inline(always)]
    pub fn bytes(&self, matrix: Option<&Matrix>) -> Rows {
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
pub fn all_aligned<const N: usize>(lanes: usize, operands: [Option<&impl Operand>; N]) -> bool {
    operands
        .into_iter()
        .flatten()
        .all(|matrix| is_aligned(lanes, matrix))
}

#[inline(always)]
fn is_aligned(lanes: usize, operand: &impl Operand) -> bool {
    let matrix = operand.matrix();
    matrix.columns & (lanes - 1) == 0
        && match matrix.is_dense() {
            true => matrix.address & (access_bytes(lanes, matrix.dtype) - 1) == 0,
            false => rows_start_aligned(lanes, operand),
        }
}

/// How rows are cut into spans. `Problem` explains the fields.
pub struct Cut {
    pub framing: Framing,
    pub period: u32,
    pub in_step: bool,
}

#[inline(always)]
pub fn cut<const M: usize, const V: usize>(
    leader: &Matrix,
    matrices: [Option<&Matrix>; M],
    vectors: [Option<&Array>; V],
    batch_invariant: bool,
) -> Cut {
    let lanes = 16 / leader.dtype.size();
    if is_aligned(lanes, leader) && all_aligned(lanes, matrices) && all_aligned(lanes, vectors) {
        return Cut {
            framing: Framing::Aligned,
            period: 1,
            in_step: false,
        };
    }
    ragged_cut(&leader.flattened(), &matrices, &vectors, batch_invariant)
}

fn ragged_cut(
    leader: &Matrix,
    matrices: &[Option<&Matrix>],
    vectors: &[Option<&Array>],
    batch_invariant: bool,
) -> Cut {
    let lanes = 16 / leader.dtype.size();
    let starts_aligned = rows_start_aligned(lanes, leader);
    let is_shifted = !(batch_invariant || leader.column_stride != 1 || starts_aligned);
    let phase = |matrix: &Matrix| {
        let matrix = matrix.flattened();
        let first = (matrix.address / matrix.dtype.size() as u64) as i64;
        let is_simple = (matrix.slabs, matrix.column_stride) == (1, 1);
        is_simple.then(|| [first, matrix.row_stride].map(|elements| elements & (lanes as i64 - 1)))
    };
    let in_step = (is_shifted || starts_aligned)
        && phase(leader).is_some()
        && matrices
            .iter()
            .flatten()
            .all(|matrix| phase(matrix) == phase(leader))
        && vectors
            .iter()
            .flatten()
            .all(|vector| vector.address.is_multiple_of(16));
    let common_zeros = (leader.row_stride | lanes as i64).trailing_zeros();
    let (framing, period) = match is_shifted {
        true => (Framing::Shifted, lanes as u32 >> common_zeros),
        false => (Framing::Fixed, 1),
    };
    Cut {
        framing,
        period,
        in_step,
    }
}

#[cold]
fn rows_start_aligned(lanes: usize, operand: &dyn Operand) -> bool {
    let matrix = operand.matrix().flattened();
    let size = matrix.dtype.size() as u64;
    let strides = ((matrix.row_stride | matrix.slab_stride) as u64).wrapping_mul(size);
    let access = access_bytes(lanes, matrix.dtype);
    matrix.column_stride == 1 && (matrix.address | strides) & (access - 1) == 0
}

fn access_bytes(lanes: usize, dtype: DType) -> u64 {
    (lanes * dtype.size()).min(16) as u64
}
