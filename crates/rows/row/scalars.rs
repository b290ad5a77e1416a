//! Views of operands that have one value for each row, or one in all.

use super::Row;
use rowfuse_device::global;

/// f32 values. An absent operand has none, and drops what is written.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Scalars {
    address: u64,
    /// In bytes: 4, or 0 for one value that serves every row.
    stride: u32,
}

impl Scalars {
    pub const ABSENT: Self = Self {
        address: 0,
        stride: 0,
    };

    /// # Safety
    /// While a kernel has the view, `address` holds a live value for each row of its shape.
    pub unsafe fn per_row(address: u64) -> Self {
        Self { address, stride: 4 }
    }

    /// # Safety
    /// While a kernel has the view, `address` holds one live value.
    pub unsafe fn single(address: u64) -> Self {
        Self { address, stride: 0 }
    }

    pub fn is_present(self) -> bool {
        self.address != 0
    }

    pub fn get(self, row: Row) -> Option<f32> {
        self.address_of(row).map(|address| {
            // SAFETY: the row exists.
            f32::from_bits(unsafe { global::load::<4>(address) }[0])
        })
    }

    /// Asks for the row's value to be brought into L2.
    pub fn prefetch(self, row: Row) {
        if let Some(address) = self.address_of(row) {
            global::prefetch(address);
        }
    }

    /// One thread of the row's team calls this.
    pub fn set(self, row: Row, value: f32) {
        if let Some(address) = self.address_of(row) {
            // SAFETY: the row exists.
            unsafe { global::store::<4>(address, [value.to_bits(); 4]) }
        }
    }

    /// The same, for an operand of i32 that says yes or no.
    pub fn set_flag(self, row: Row, flag: bool) {
        self.set(row, f32::from_bits(flag.into()));
    }

    /// The value, if there is one for all rows.
    pub fn get_single(self) -> Option<f32> {
        // SAFETY: a view that is present and single has a value.
        self.is_single()
            .then(|| f32::from_bits(unsafe { global::load::<4>(self.address) }[0]))
    }

    /// One thread of the grid calls this.
    pub fn set_single(self, value: f32) {
        if self.is_single() {
            // SAFETY: a view that is present and single has a value.
            unsafe { global::store::<4>(self.address, [value.to_bits(); 4]) }
        }
    }

    /// Raises a single value to at least `bits`, compared as i32. Any thread may call this. Floats
    /// that are not negative have the same order as their bits.
    pub fn raise_bits(self, bits: u32) {
        if self.is_single() {
            // SAFETY: a view that is present and single has a value.
            unsafe { global::atomic_max(self.address, bits as i32) }
        }
    }

    fn is_single(self) -> bool {
        self.is_present() && self.stride == 0
    }

    pub(super) fn address_of(self, row: Row) -> Option<u64> {
        let offset = u64::from(row.index) * u64::from(self.stride);
        (self.is_present() && row.exists).then_some(self.address + offset)
    }
}

/// One i32 or i64 for each row.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Indices {
    address: u64,
    is_i64: bool,
}

impl Indices {
    pub const ABSENT: Self = Self {
        address: 0,
        is_i64: false,
    };

    /// # Safety
    /// While a kernel has the view, `address` holds a live index for each row of its shape.
    pub unsafe fn new(address: u64, is_i64: bool) -> Self {
        Self { address, is_i64 }
    }

    pub fn get(self, row: Row) -> Option<i64> {
        let index = u64::from(row.index);
        // SAFETY: the row exists.
        (self.address != 0 && row.exists).then(|| unsafe {
            if self.is_i64 {
                let [low, high, ..] = global::load::<8>(self.address + 8 * index);
                (u64::from(high) << 32 | u64::from(low)) as i64
            } else {
                (global::load::<4>(self.address + 4 * index)[0] as i32).into()
            }
        })
    }
}
