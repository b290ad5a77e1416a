//! Folds a tensor's dimensions into the slabs, rows and columns of a [`Matrix`].

use rowfuse::raw::Matrix;
use rowfuse_ops::{Extent, Operand};

/// A size and a stride.
pub type Dimension = (usize, i64);

/// The strides that an operand may have, beyond those of its rows and of slabs like the others'.
#[derive(Clone, Copy)]
pub struct Freedom {
    pub has_own_slabs: bool,
    has_batches: bool,
    skips_columns: bool,
}

impl Freedom {
    pub fn of(operand: &Operand) -> Self {
        Self {
            has_own_slabs: operand.may_be_nested || operand.extent == Extent::Table,
            has_batches: operand.may_be_nested,
            skips_columns: operand.may_skip_columns,
        }
    }
}

pub fn len(dimensions: &[Dimension]) -> usize {
    dimensions.iter().map(|(size, _)| size).product()
}

/// The dimensions that count rows, and the last `row_dims`, which make one.
pub fn split(dimensions: &[Dimension], row_dims: usize) -> (&[Dimension], &[Dimension]) {
    dimensions.split_at(dimensions.len().saturating_sub(row_dims))
}

/// The same sizes, with the strides that PyTorch gives a contiguous tensor.
pub fn dense(dimensions: &[Dimension]) -> Vec<Dimension> {
    let (mut dense, mut step) = (dimensions.to_vec(), 1);
    for (size, stride) in dense.iter_mut().rev() {
        *stride = step;
        step *= (*size).max(1) as i64;
    }
    dense
}

/// As in PyTorch, a stride that is never stepped over does not count.
pub fn is_contiguous(dimensions: &[Dimension]) -> bool {
    let is_dense = |(index, &(size, stride)): (usize, &Dimension)| {
        size == 1 || stride == len(&dimensions[index + 1..]) as i64
    };
    dimensions.iter().enumerate().all(is_dense) || len(dimensions) == 0
}

/// Gives `dense` the strides of a tensor whose last `row_dims` dimensions make one row, if the
/// kernels can address such a tensor.
pub fn strided(
    dense: Matrix,
    dimensions: &[Dimension],
    row_dims: usize,
    freedom: Freedom,
) -> Option<Matrix> {
    let (outer, inner) = dimensions.split_at(dimensions.len().checked_sub(row_dims)?);
    let mut matrix = match merge(inner)[..] {
        [] | [(_, 1)] => dense,
        [(_, stride)] if freedom.skips_columns => dense.with_column_stride(stride),
        _ => return None,
    };
    let mut levels = merge(outer);
    if levels.len() > 2 + usize::from(freedom.has_batches) {
        return None;
    }
    let mut next_level = || levels.pop().unwrap_or((1, 0));
    (matrix.rows, matrix.row_stride) = next_level();
    (matrix.slabs, matrix.slab_stride) = next_level();
    (matrix.batches, matrix.batch_stride) = next_level();
    Some(matrix)
}

/// The fewest dimensions that visit the same elements in the same order.
fn merge(dimensions: &[Dimension]) -> Vec<Dimension> {
    let mut merged: Vec<Dimension> = Vec::new();
    for &(size, stride) in dimensions.iter().filter(|(size, _)| *size != 1) {
        match merged.last_mut() {
            Some(outer) if outer.1 == stride * size as i64 => *outer = (outer.0 * size, stride),
            _ => merged.push((size, stride)),
        }
    }
    merged
}
