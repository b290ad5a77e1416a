//! Folds a tensor's dimensions into the slabs, rows and columns of a [`Matrix`].

use rowfuse::raw::Matrix;

/// A size and a stride.
pub type Dimension = (usize, i64);

pub fn len(dimensions: &[Dimension]) -> usize {
    dimensions.iter().map(|(size, _)| size).product()
}

/// The number of rows and of columns, if the last `row_dims` dimensions make one row.
pub fn rows_and_columns(dimensions: &[Dimension], row_dims: usize) -> (usize, usize) {
    let (outer, inner) = dimensions.split_at(dimensions.len().saturating_sub(row_dims));
    (len(outer), len(inner))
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
pub fn strided(dense: Matrix, dimensions: &[Dimension], row_dims: usize) -> Option<Matrix> {
    let (outer, inner) = dimensions.split_at(dimensions.len().checked_sub(row_dims)?);
    if !matches!(merge(inner)[..], [] | [(_, 1)]) {
        return None;
    }
    match merge(outer)[..] {
        [] => Some(dense),
        [(_, row_stride)] => Some(dense.with_row_stride(row_stride)),
        [(slabs, slab_stride), (rows, row_stride)] => {
            let slab = Matrix::new(dense.address, dense.dtype, rows, dense.columns);
            let slab = slab.with_row_stride(row_stride);
            Some(slab.with_slabs(slabs, slab_stride))
        }
        _ => None,
    }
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
