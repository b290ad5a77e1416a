//! Folds a tensor's dimensions into the batches, slabs, rows and columns of a [`Matrix`].

use crate::{DType, Matrix};

impl Matrix {
    /// The rows along the last dimension of a strided tensor, given the size and the stride of each
    /// dimension, the outermost first. It is `None` if the rows need more than three strides.
    /// Few operands may have the third, which makes batches, or a column stride.
    ///
    /// ```
    /// use rowfuse_runtime::{DType, Matrix};
    ///
    /// // Two heads of 8 in each token of a QKV buffer, for 3 sequences of 5 tokens.
    /// let heads = Matrix::from_dimensions(0, DType::F32, [(3, 240), (5, 48), (2, 8), (8, 1)]);
    /// assert_eq!(heads, Some(Matrix::new(0, DType::F32, 2, 8).with_slabs(15, 48)));
    /// // The first 4 tokens of each sequence need a third stride.
    /// let fewer = Matrix::from_dimensions(0, DType::F32, [(3, 240), (4, 48), (2, 8), (8, 1)]);
    /// assert_eq!(fewer, heads.map(|it| it.with_slabs(4, 48).with_batches(3, 240)));
    /// let four = [(2, 1000), (3, 240), (4, 48), (2, 8), (8, 1)];
    /// assert_eq!(Matrix::from_dimensions(0, DType::F32, four), None);
    /// ```
    pub fn from_dimensions(
        address: u64,
        dtype: DType,
        dimensions: impl IntoIterator<Item = (usize, i64), IntoIter: DoubleEndedIterator>,
    ) -> Option<Self> {
        let mut outwards = dimensions.into_iter().rev();
        let (columns, column_stride) = outwards.next().unwrap_or((1, 1));
        // Rows, slabs and batches. A stride that is never stepped over does not count.
        let (mut axes, mut axis) = ([(1, columns as i64), (1, 0), (1, 0)], 0);
        for (size, stride) in outwards.filter(|&(size, _)| size != 1) {
            let (count, step) = axes[axis];
            if count == 1 {
                axes[axis] = (size, stride);
            } else if step.checked_mul(count as i64) == Some(stride) {
                axes[axis].0 = count.checked_mul(size)?;
            } else {
                axis += 1;
                *axes.get_mut(axis)? = (size, stride);
            }
        }
        let [rows, slabs, batches] = axes;
        let matrix = Self::new(address, dtype, rows.0, columns)
            .with_column_stride(if columns == 1 { 1 } else { column_stride })
            .with_row_stride(rows.1)
            .with_slabs(slabs.0, slabs.1);
        Some(matrix.with_batches(batches.0, batches.1))
    }
}
