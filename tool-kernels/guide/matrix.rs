//! The steps' view of device memory.

use super::LANES;
use rowfuse_device::global;
use rowfuse_rows::{
    Float, Vector,
    element::{Bf16, Element},
};

/// Rows of bf16 with no gap between them. Outside them, a read gives 0 and a write does nothing.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Matrix {
    address: u64,
    rows: u32,
    columns: u32,
}

impl Matrix {
    /// # Safety
    /// While a kernel has the view, its elements are live memory that no other view has. For the
    /// steps with 16-byte accesses, every row starts at a multiple of 16 bytes.
    pub unsafe fn new(address: u64, rows: u32, columns: u32) -> Self {
        Self {
            address,
            rows,
            columns,
        }
    }

    pub(super) fn columns(self) -> u32 {
        self.columns
    }

    pub(super) fn get(self, row: u32, column: u32) -> f32 {
        self.locate(row, column).map_or(0.0, |address| {
            // SAFETY: the element is in bounds.
            Bf16::unpack(unsafe { global::load::<2>(address) }[0], 0)
        })
    }

    pub(super) fn set(self, row: u32, column: u32, value: f32) {
        if let Some(address) = self.locate(row, column) {
            // SAFETY: the element is in bounds, and each step writes it from one thread.
            unsafe { global::store::<2>(address, [Bf16::pack(&[value; 2]); 4]) }
        }
    }

    /// The eight elements from `column` on, which is a multiple of eight.
    pub(super) fn load(self, row: u32, column: u32) -> Vector<Bf16> {
        Vector::unpack(self.locate_packet(row, column).map_or([0; 4], |address| {
            // SAFETY: the packet is aligned and in bounds.
            unsafe { global::load::<16>(address) }
        }))
    }

    pub(super) fn store(self, row: u32, column: u32, values: Vector<Bf16>) {
        if let Some(address) = self.locate_packet(row, column) {
            // SAFETY: the packet is aligned and in bounds, and each step writes it from one thread.
            unsafe { global::store::<16>(address, values.pack::<Bf16>(0)) }
        }
    }

    /// The address of the 16 bytes that hold an element.
    pub(super) fn locate_packet(self, row: u32, column: u32) -> Option<u64> {
        self.locate(row, column / LANES * LANES)
    }

    /// Rows and columns fit in 32 bits, but their product does not.
    fn locate(self, row: u32, column: u32) -> Option<u64> {
        let index = u64::from(row) * u64::from(self.columns) + u64::from(column);
        let address = self.address + index * Bf16::BYTES as u64;
        (row < self.rows && column < self.columns).then_some(address)
    }
}
