//! The view of one f32 for each block of columns, as scaled matrix products read them.

use super::{Row, Span};
use crate::{Float, Specialiser};
use rowfuse_device::global;

/// Column-major: the values of one block for all rows lie together, padded with ones to 16 bytes.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct BlockScales {
    address: u64,
    rows: u32,
    is_present: bool,
}

impl BlockScales {
    /// The columns in a block.
    pub const COLUMNS: usize = 128;
    /// The rows are padded to a multiple of this.
    pub const ROW_UNIT: usize = 4;
    pub const ABSENT: Self = Self {
        address: 0,
        rows: 0,
        is_present: false,
    };

    /// # Safety
    /// While a kernel has the view, `address` holds the padded values of its domain, which has `rows`.
    pub unsafe fn new(address: u64, rows: u32) -> Self {
        Self {
            address,
            rows,
            is_present: true,
        }
    }

    pub fn is_present(&self) -> bool {
        self.is_present
    }

    /// Each span of a block calls this. The first stores the value, and in the last row the next ones pad it.
    pub fn set<T: Float>(&self, row: Row, span: Span<T>, value: f32) {
        let (column, padded) = (
            span.column as u32,
            self.rows.next_multiple_of(Self::ROW_UNIT as u32),
        );
        let place = column % Self::COLUMNS as u32 / T::LANES as u32;
        let count = if row.index + 1 == self.rows {
            padded - row.index
        } else {
            1
        };
        if self.is_present & row.exists & !span.is_scattered() & span.is_whole() & (place < count) {
            // An index of 32 bits serves up to 512 GiB of FP8.
            let block = (column / Self::COLUMNS as u32).wrapping_mul(padded);
            let address = self.address + 4 * u64::from(block.wrapping_add(row.index + place));
            let value = if place == 0 { value } else { 1.0 };
            // SAFETY: the block is in the row, and the index below the padded number of rows.
            unsafe { global::store::<4>(address, [value.to_bits(); 4]) }
        }
    }
}

impl Specialiser {
    /// The entry takes the scales to be there. A branch around them would keep its spans from overlapping.
    #[inline(always)]
    pub fn has_block_scales(&mut self, scales: &mut BlockScales) {
        self.fix(&mut scales.is_present, true);
    }
}
