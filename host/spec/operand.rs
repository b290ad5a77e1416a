//! One operand of a case: what it is for, where it lies and what it holds.

use rowfuse_runtime::{DType, Matrix};
use std::{fmt, sync::Arc};

/// The name of an operand's field.
pub type Role = &'static str;

/// The value at a row and a column. An array of M values is a column, and one of N is a row.
#[derive(Clone)]
pub struct Values(pub Arc<dyn Fn(usize, usize) -> f64 + Send + Sync>);

impl Values {
    pub fn new(at: impl Fn(usize, usize) -> f64 + Send + Sync + 'static) -> Self {
        Self(Arc::new(at))
    }

    /// Small values, but for the last of the second row.
    pub fn ending_second_row(value: f64, columns: usize) -> Self {
        Self::new(move |row, at| match (row, at) == (1, columns - 1) {
            true => value,
            false => (at % 5) as f64 - 1.5,
        })
    }
}

/// The same value everywhere.
impl From<f64> for Values {
    fn from(value: f64) -> Self {
        Self::new(move |_, _| value)
    }
}

/// A pattern that repeats along each row.
impl<const LEN: usize> From<[f64; LEN]> for Values {
    fn from(pattern: [f64; LEN]) -> Self {
        Self::new(move |_, column| pattern[column % LEN])
    }
}

/// A pattern that repeats in both directions.
impl<const ROWS: usize, const LEN: usize> From<[[f64; LEN]; ROWS]> for Values {
    fn from(pattern: [[f64; LEN]; ROWS]) -> Self {
        Self::new(move |row, column| pattern[row % ROWS][column % LEN])
    }
}

impl fmt::Debug for Values {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("given")
    }
}

/// A result that a case states outright. It is checked as well as the reference's.
#[derive(Clone, Debug)]
pub enum Stated {
    /// To six digits, and within the reference's tolerance.
    Roughly(Values),
    /// The very bits that these values round to.
    Exactly(Values),
}

/// The strides of a matrix, in elements.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Strides {
    /// N if absent.
    pub row_stride: Option<i64>,
    /// 1 if absent.
    pub column_stride: Option<i64>,
    /// The rows in a slab, which divide M, and the distance between slabs.
    pub slabs: Option<(usize, i64)>,
    /// The batches, which divide the slabs, and the distance between them.
    pub batches: Option<(usize, i64)>,
}

impl Strides {
    pub fn rows(row_stride: i64) -> Self {
        Self {
            row_stride: Some(row_stride),
            ..Self::default()
        }
    }

    pub fn columns(self, column_stride: i64) -> Self {
        let column_stride = Some(column_stride);
        Self {
            column_stride,
            ..self
        }
    }

    pub fn slabs(self, rows: usize, slab_stride: i64) -> Self {
        let slabs = Some((rows, slab_stride));
        Self { slabs, ..self }
    }

    pub fn batches(self, count: usize, batch_stride: i64) -> Self {
        let batches = Some((count, batch_stride));
        Self { batches, ..self }
    }

    pub fn apply(self, dense: Matrix) -> Matrix {
        let mut matrix = dense
            .with_row_stride(self.row_stride.unwrap_or(dense.row_stride))
            .with_column_stride(self.column_stride.unwrap_or(1));
        if let Some((rows, slab_stride)) = self.slabs {
            matrix = matrix.with_slabs(dense.rows / rows, slab_stride);
            matrix.rows = rows;
        }
        if let Some((count, batch_stride)) = self.batches {
            matrix = matrix.with_batches(count, batch_stride);
            matrix.slabs /= count;
        }
        matrix
    }
}

#[derive(Clone, Debug)]
pub struct Operand {
    pub dtype: DType,
    /// The rows and columns, if they are not the usual ones.
    pub size: Option<(usize, usize)>,
    /// The elements between a 256-byte boundary and the operand's lowest address.
    pub shift: usize,
    pub strides: Strides,
    /// Another operand whose memory this one shares, and the elements by which it lies after it.
    pub host: Option<(Role, usize)>,
    /// What it holds before the call. If absent, an input is random.
    pub values: Option<Values>,
    pub stated: Option<Stated>,
}

/// The distance in elements from a matrix's first row to its row `row`.
pub fn row_offset(matrix: &Matrix, row: usize) -> i64 {
    let (slab, row) = (row / matrix.rows, row % matrix.rows);
    let (batch, slab) = (slab / matrix.slabs, slab % matrix.slabs);
    batch as i64 * matrix.batch_stride
        + slab as i64 * matrix.slab_stride
        + row as i64 * matrix.row_stride
}

/// The elements that a matrix spans below its first one, and from its first one upwards.
pub fn reach(matrix: &Matrix) -> (usize, usize) {
    let axes = matrix.axes();
    if axes.iter().any(|&(count, _)| count == 0) {
        return (0, 0);
    }
    let ends = axes.map(|(count, stride)| (count as i64 - 1) * stride);
    let below: i64 = ends.iter().map(|end| -end.min(&0)).sum();
    let above: i64 = ends.iter().map(|end| end.max(&0)).sum();
    (below as usize, above as usize + 1)
}
