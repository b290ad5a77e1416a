//! Describes operands to the benchmark's own kernels.

use rowfuse_device::Grid;
use rowfuse_runtime::{Array, Matrix};
use tool_kernels::bench::view::Table;

const THREADS: u32 = 256;

pub fn thread_for_each(count: u32) -> Grid {
    Grid::new(count.div_ceil(THREADS), THREADS)
}

/// One slab with no negative stride, whose elements have at most 4 bytes.
pub fn table(matrix: Matrix) -> Table {
    let size = matrix.dtype.size() as u64;
    Table {
        address: matrix.address,
        row_stride: matrix.row_stride as u64 * size,
        column_stride: matrix.column_stride as u64 * size,
        rows: matrix.rows as u32,
        columns: matrix.columns as u32,
        element_bytes: size as u32,
    }
}

/// An array as a matrix of one row.
pub fn as_row(array: Array) -> Matrix {
    Matrix::new(array.address, array.dtype, 1, array.len)
}

/// An array as a matrix of one column.
pub fn as_column(array: Array) -> Matrix {
    Matrix::new(array.address, array.dtype, array.len, 1)
}

/// A matrix with no gaps as an array.
pub fn flat(matrix: Matrix) -> Array {
    Array::new(matrix.address, matrix.dtype, matrix.rows * matrix.columns)
}
