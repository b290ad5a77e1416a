//! Descriptions of device memory. They own nothing.

use crate::DType;

/// Consecutive elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Array {
    /// The device address of the first element.
    pub address: u64,
    /// The type of the elements.
    pub dtype: DType,
    /// The number of elements.
    pub len: usize,
}

impl Array {
    /// As a `bad_target` or a `bad_index`, it makes the kernel stop the device with a failed assertion.
    pub const STOP: Self = Self::new(rowfuse_device::flag::STOP, DType::I32, 1);

    /// `len` elements from `address` on.
    #[inline]
    pub const fn new(address: u64, dtype: DType, len: usize) -> Self {
        Self {
            address,
            dtype,
            len,
        }
    }
}

/// Rows of elements, in one or more slabs. Strides count elements and may be negative.
///
/// The heads of one token in a QKV buffer are a slab. An operation sees the rows of all slabs in
/// order, and an operand with one slab goes with any other that has as many rows in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Matrix {
    /// The device address of the first element of the first row.
    pub address: u64,
    /// The type of the elements.
    pub dtype: DType,
    /// The number of slabs.
    pub slabs: usize,
    /// The number of rows in each slab.
    pub rows: usize,
    /// The number of elements in each row.
    pub columns: usize,
    /// The distance from one slab to the next.
    pub slab_stride: i64,
    /// The distance from one row of a slab to the next.
    pub row_stride: i64,
    /// The distance from one element to the next. Few operands may have one other than 1.
    pub column_stride: i64,
    /// How often all the slabs are repeated. Few operands may have uneven batches of slabs.
    pub batches: usize,
    /// The distance from one batch to the next.
    pub batch_stride: i64,
}

impl Matrix {
    /// One slab of rows with no gap between them.
    #[inline]
    pub const fn new(address: u64, dtype: DType, rows: usize, columns: usize) -> Self {
        Self {
            address,
            dtype,
            slabs: 1,
            rows,
            columns,
            slab_stride: 0,
            row_stride: columns as i64,
            column_stride: 1,
            batches: 1,
            batch_stride: 0,
        }
    }

    /// Sets the distance from one row to the next.
    pub fn with_row_stride(self, row_stride: i64) -> Self {
        Self { row_stride, ..self }
    }

    /// Sets the distance from one element of a row to the next.
    pub fn with_column_stride(self, column_stride: i64) -> Self {
        Self {
            column_stride,
            ..self
        }
    }

    /// Repeats the rows `slabs` times, `slab_stride` elements apart.
    pub fn with_slabs(self, slabs: usize, slab_stride: i64) -> Self {
        Self {
            slabs,
            slab_stride,
            ..self
        }
    }

    /// Repeats the slabs `batches` times, `batch_stride` elements apart.
    pub fn with_batches(self, batches: usize, batch_stride: i64) -> Self {
        Self {
            batches,
            batch_stride,
            ..self
        }
    }

    /// The number of rows in all slabs together.
    #[inline]
    pub fn total_rows(&self) -> usize {
        (self.slabs.saturating_mul(self.rows)).saturating_mul(self.batches)
    }
}

impl Matrix {
    /// The same elements in one slab, if that is possible, and with fixed values for the strides
    /// that are never used. Two matrices are the same memory if their flattened forms are equal.
    #[inline(always)]
    pub fn flattened(mut self) -> Self {
        if self.batches != 1 {
            return self.with_fewer_levels();
        }
        self.batch_stride = 0;
        if self.slabs != 1 {
            if self.rows == 1 {
                self.row_stride = self.slab_stride;
            }
            let is_even = (self.rows as i64).checked_mul(self.row_stride) == Some(self.slab_stride);
            if self.slabs == 0 || self.rows == 0 || is_even {
                (self.slabs, self.rows) = (1, self.total_rows());
            }
        }
        if self.slabs == 1 {
            self.slab_stride = 0;
            if self.rows <= 1 {
                self.row_stride = 0;
            }
        }
        if self.columns <= 1 {
            self.column_stride = 1;
        }
        self
    }

    #[cold]
    fn with_fewer_levels(self) -> Self {
        let batch = self.with_batches(1, 0).flattened();
        let is_even =
            (batch.slabs as i64).checked_mul(batch.slab_stride) == Some(self.batch_stride);
        let merged = match batch.slabs {
            1 => batch.with_slabs(self.batches, self.batch_stride),
            slabs if is_even || self.batches == 0 => {
                batch.with_slabs(slabs.saturating_mul(self.batches), batch.slab_stride)
            }
            _ => return batch.with_batches(self.batches, self.batch_stride),
        };
        merged.flattened()
    }

    /// Whether it has no element.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.batches == 0 || self.slabs == 0 || self.rows == 0 || self.columns == 0
    }

    /// Whether it is laid out as [`Self::new`] has it. Most are, and need little arithmetic.
    #[inline(always)]
    pub fn is_dense(&self) -> bool {
        (self.batches, self.slabs, self.column_stride) == (1, 1, 1)
            && self.row_stride == self.columns as i64
    }

    /// The count and the stride of each axis, the innermost first.
    #[inline(always)]
    pub fn axes(&self) -> [(usize, i64); 4] {
        [
            (self.columns, self.column_stride),
            (self.rows, self.row_stride),
            (self.slabs, self.slab_stride),
            (self.batches, self.batch_stride),
        ]
    }

    /// The places of the lowest and the highest element, counted from the first, unless they
    /// overflow. The matrix must have an element.
    #[inline(always)]
    pub fn extremes(&self) -> Option<[i64; 2]> {
        let [mut lowest, mut highest] = [0i64; 2];
        for (count, stride) in self.axes() {
            if count > 1 && stride != 0 {
                let reach = i64::try_from(count - 1).ok()?.checked_mul(stride)?;
                match reach {
                    ..0 => lowest = lowest.checked_add(reach)?,
                    _ => highest = highest.checked_add(reach)?,
                }
            }
        }
        Some([lowest, highest])
    }
}

impl From<Array> for Matrix {
    /// One row.
    #[inline]
    fn from(array: Array) -> Self {
        Self::new(array.address, array.dtype, 1, array.len)
    }
}
