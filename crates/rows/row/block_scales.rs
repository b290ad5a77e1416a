//! The view of one f32 for each block of columns, as scaled matrix products read them.

use super::{Row, Span};
use crate::Float;
use rowfuse_device::global;

/// Column-major: the values of one block for all rows lie together, padded with ones to 16 bytes.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct BlockScales {
    address: u64,
    rows: u32,
}

impl BlockScales {
    /// The columns in a block.
    pub const COLUMNS: usize = 128;
    /// The rows are padded to a multiple of this.
    pub const ROW_UNIT: usize = 4;
    pub const ABSENT: Self = Self {
        address: 0,
        rows: 0,
    };

    /// # Safety
    /// While a kernel has the view, `address` holds the padded values of its domain, which has `rows`.
    pub unsafe fn new(address: u64, rows: u32) -> Self {
        Self { address, rows }
    }

    pub fn is_present(&self) -> bool {
        self.address != 0
    }

    /// Sets the value of the block that starts with `span`, if one does.
    pub fn set<T: Float>(&self, row: Row, span: Span<T>, value: f32) {
        let (column, padded) = (
            span.column as u32,
            self.rows.next_multiple_of(Self::ROW_UNIT as u32),
        );
        let is_first = !span.is_scattered() && column.is_multiple_of(Self::COLUMNS as u32);
        if !(self.is_present() && row.exists && is_first && span.is_whole()) {
            return;
        }
        let block = u64::from(column / Self::COLUMNS as u32) * u64::from(padded);
        let store = |index: u32, value: f32| {
            let address = self.address + 4 * (block + u64::from(index));
            // SAFETY: the block is in the row, and the index below the padded number of rows.
            unsafe { global::store::<4>(address, [value.to_bits(); 4]) }
        };
        store(row.index, value);
        if row.index + 1 == self.rows {
            (self.rows..padded).for_each(|index| store(index, 1.0));
        }
    }
}
