//! How well the operands are aligned, and so how their rows are cut into spans.

use super::{Access, Extent, Operand, Operands};
use crate::Problem;
use rowfuse_rows::Framing;
use rowfuse_runtime::{DType, Matrix};

/// Whether a team's spans go over it.
#[inline(always)]
pub fn has_spans(operand: &Operand) -> bool {
    matches!(
        (operand.extent, operand.access),
        (Extent::Rows | Extent::Source | Extent::Table, _) | (Extent::PerColumn, Access::Read)
    )
}

/// Whether every row of these operands is a whole number of aligned spans of `lanes` columns.
#[inline(always)]
pub fn all_aligned<const N: usize>(lanes: usize, operands: [Option<impl Into<Matrix>>; N]) -> bool {
    let mut present = operands.into_iter().flatten();
    present.all(|operand| is_aligned(lanes, &operand.into()))
}

#[inline(always)]
pub fn is_aligned(lanes: usize, matrix: &Matrix) -> bool {
    matrix.columns & (lanes - 1) == 0
        && match matrix.is_dense() {
            true => matrix.address & (access_bytes(lanes, matrix.dtype) - 1) == 0,
            false => rows_start_aligned(lanes, *matrix),
        }
}

/// Sets the fields of a problem that is not aligned. `leader` is flattened.
pub fn ragged(operation: &impl Operands, leader: &Matrix, problem: &mut Problem) {
    let lanes = problem.lanes() as usize;
    let starts_aligned = rows_start_aligned(lanes, *leader);
    let is_shifted = !(problem.batch_invariant || leader.column_stride != 1 || starts_aligned);
    let phase = |matrix: Matrix| {
        let matrix = matrix.flattened();
        let first = (matrix.address / matrix.dtype.size() as u64) as i64;
        let is_simple = (matrix.slabs, matrix.column_stride) == (1, 1);
        is_simple.then(|| [first, matrix.row_stride].map(|elements| elements & (lanes as i64 - 1)))
    };
    let mut in_step = (is_shifted || starts_aligned) && phase(*leader).is_some();
    let _ = operation.each_operand(|operand, matrix| {
        in_step &= match (operand.extent, matrix.filter(|_| has_spans(&operand))) {
            (_, None) => true,
            (Extent::PerColumn, Some(vector)) => vector.address.is_multiple_of(16),
            (_, Some(matrix)) => phase(matrix) == phase(*leader),
        };
        Ok(())
    });
    let common_zeros = (leader.row_stride | lanes as i64).trailing_zeros();
    (problem.framing, problem.period) = match is_shifted {
        true => (Framing::Shifted, lanes as u32 >> common_zeros),
        false => (Framing::Fixed, 1),
    };
    (problem.in_step, problem.column_stride) = (in_step, leader.column_stride);
}

#[cold]
fn rows_start_aligned(lanes: usize, matrix: Matrix) -> bool {
    let matrix = matrix.flattened();
    let size = matrix.dtype.size() as u64;
    let strides =
        ((matrix.row_stride | matrix.slab_stride | matrix.batch_stride) as u64).wrapping_mul(size);
    let access = access_bytes(lanes, matrix.dtype);
    matrix.column_stride == 1 && (matrix.address | strides) & (access - 1) == 0
}

#[inline(always)]
fn access_bytes(lanes: usize, dtype: DType) -> u64 {
    (lanes * dtype.size()).min(16) as u64
}
