//! Moves up to one packet between a row and a thread, with the widest accesses that are legal.

use super::span::{lies_within, touches};
use crate::{
    device::{Packet, Route, copy, global, shared},
    element::Element,
};
use core::{array, marker::PhantomData};

/// `len` neighbouring columns of a row of `E`. Only those within the row are touched.
///
/// Every `unsafe` block here rests on the promise that made the row's view: its `columns` elements
/// are live memory, which no other thread writes where this one reads or writes.
pub(super) struct Run<E> {
    /// The address of column 0.
    pub row: u64,
    /// The address past the last byte of the row's operand.
    pub end: u64,
    pub column: i32,
    pub columns: u32,
    pub len: usize,
    /// In elements.
    pub stride: i64,
    /// Known to have no gaps, to start at a multiple of its size, and to be all in or all out of the row.
    pub aligned: bool,
    pub element: PhantomData<E>,
}

impl<E: Element> Run<E> {
    /// A lane outside the row is 0 or repeats the nearest element. Repeating needs no branch, so
    /// the loads of all lanes overlap.
    pub fn load(&self) -> Packet {
        let address = self.address(self.column);
        // SAFETY: see the type. Each arm checks its own bounds and alignment.
        unsafe {
            if self.is_whole_at(16) {
                global::load::<16>(address)
            } else if self.aligned || !self.touches_row() {
                [0; 4]
            } else if E::BYTES == 1 && self.is_whole_at(4) {
                array::from_fn(|word| global::load::<4>(address + 4 * word as u64)[0])
            } else if E::BYTES == 2 && self.is_whole_at(2) {
                Self::load_lanes(|lane| address + 2 * lane as u64)
            } else {
                Self::load_lanes(|lane| self.address(self.nearest(self.column + lane as i32)))
            }
        }
    }

    unsafe fn load_lanes(address: impl Fn(usize) -> u64) -> Packet {
        let mut packet = [0; 4];
        for lane in 0..E::LANES {
            // SAFETY: the caller vouches for the addresses.
            let bits = unsafe {
                match E::BYTES {
                    1 => global::load::<1>(address(lane)),
                    2 => global::load::<2>(address(lane)),
                    _ => global::load::<4>(address(lane)),
                }
            };
            packet[lane / E::PER_WORD] |= bits[0] << Self::lane_shift(lane);
        }
        packet
    }

    /// Lanes outside the row are dropped.
    pub fn store(&self, packet: Packet) {
        let (address, bytes) = (self.address(self.column), self.len * E::BYTES);
        // SAFETY: see the type. Each arm checks its own bounds and alignment.
        unsafe {
            if self.is_whole_at(bytes) {
                return store_bytes(bytes, address, packet);
            }
            if self.aligned || !self.touches_row() {
                return;
            }
            if self.len == 16 && self.is_whole_at(4) {
                for (word, bits) in packet.into_iter().enumerate() {
                    global::store::<4>(address + 4 * word as u64, [bits; 4]);
                }
                return;
            }
            for lane in 0..E::LANES {
                if lane < self.len && ((self.column + lane as i32) as u32) < self.columns {
                    let bits = packet[lane / E::PER_WORD] >> Self::lane_shift(lane);
                    let offset = self.stride.wrapping_mul((lane * E::BYTES) as i64);
                    store_bytes(E::BYTES, address.wrapping_add_signed(offset), [bits; 4]);
                }
            }
        }
    }

    /// Starts to copy the run into a slot. Lanes past the row's end become 0, and those
    /// before its start are left to [`without_head`].
    ///
    /// # Safety
    /// The slot is this thread's, and is not read before the copy has been waited for.
    pub unsafe fn fetch(&self, slot: u32, route: Route) {
        // compute-sanitizer takes a short copy for a whole one, so none starts beyond this.
        let last_packet = self.end.wrapping_sub(16);
        // SAFETY: see the type. The copy stops at the row's end. It may begin before the row's
        // start, but within the same 16 bytes, and so within the same allocation.
        unsafe {
            let address = self.address(self.column);
            if self.aligned {
                let (source, bytes) = if self.touches_row() {
                    (address, 16)
                } else {
                    (last_packet, 0)
                };
                copy::start(slot, source, bytes, route);
            } else if self.is_whole_at(16) {
                copy::start(slot, address, 16, route);
            } else if !self.touches_row() {
                shared::store(slot, [0; 4]);
            } else if self.starts_at(16) && address <= last_packet {
                let inside = (self.columns as i32 - self.column).min(E::LANES as i32);
                copy::start(slot, address, inside as u32 * E::BYTES as u32, route);
            } else {
                let past_the_end = lanes_from::<E>(self.columns as i32 - self.column);
                let packet = self.load();
                shared::store(
                    slot,
                    array::from_fn(|word| packet[word] & !past_the_end[word]),
                );
            }
        }
    }

    fn touches_row(&self) -> bool {
        touches(self.column, self.len, self.columns, self.aligned)
    }

    fn starts_at(&self, alignment: usize) -> bool {
        self.stride == 1 && self.address(self.column).is_multiple_of(alignment as u64)
    }

    fn is_whole_at(&self, alignment: usize) -> bool {
        match self.aligned {
            true => self.touches_row(),
            false => self.starts_at(alignment) & lies_within(self.column, self.len, self.columns),
        }
    }

    fn nearest(&self, column: i32) -> i32 {
        column.min(self.columns as i32 - 1).max(0)
    }

    fn address(&self, column: i32) -> u64 {
        let offset = self
            .stride
            .wrapping_mul(i64::from(column) * E::BYTES as i64);
        self.row.wrapping_add_signed(offset)
    }

    fn lane_shift(lane: usize) -> usize {
        lane % E::PER_WORD * E::BYTES * 8
    }
}

/// Clears the lanes of a fetched packet that lie before column 0. It takes no branch, which would
/// keep the reads of a batch from overlapping.
pub(super) fn without_head<E: Element>(packet: Packet, column: i32) -> Packet {
    let kept = lanes_from::<E>(-column);
    array::from_fn(|word| packet[word] & kept[word])
}

/// The bits of the lanes from `first` on.
fn lanes_from<E: Element>(first: i32) -> Packet {
    let first_bit = first.clamp(0, E::LANES as i32) as u32 * 8 * E::BYTES as u32;
    array::from_fn(|word| u32::MAX.unbounded_shl(first_bit.saturating_sub(32 * word as u32)))
}

unsafe fn store_bytes(bytes: usize, address: u64, packet: Packet) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        match bytes {
            1 => global::store::<1>(address, packet),
            2 => global::store::<2>(address, packet),
            4 => global::store::<4>(address, packet),
            8 => global::store::<8>(address, packet),
            _ => global::store::<16>(address, packet),
        }
    }
}
