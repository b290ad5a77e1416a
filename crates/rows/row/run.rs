//! Moves up to one packet between a row and a thread, with the widest accesses that are legal.

use crate::element::Element;
use core::{array, marker::PhantomData};
use rowfuse_device::{Packet, convert, global};

/// What is known of a run's address.
#[derive(Clone, Copy)]
pub(super) enum Alignment {
    /// It is a multiple of the run's size, and the elements have no gaps.
    Certain,
    /// The same may hold, and is worth a test.
    Likely,
    /// Not worth a test: each element is an access of its own.
    Elementwise,
    /// The run is a packet with no gaps, and the aligned packets that it touches are in the row.
    Straddling,
}

/// `len` elements of a row of `E`.
///
/// Every `unsafe` block here rests on the promise that made the row's view: its elements are live
/// memory, which no other thread writes where this one reads or writes.
pub(super) struct Run<E> {
    pub address: u64,
    pub len: usize,
    /// In elements.
    pub stride: i64,
    /// If not, the run is not touched, and reads as 0.
    pub is_in_row: bool,
    pub alignment: Alignment,
    pub element: PhantomData<E>,
}

impl<E: Element> Run<E> {
    pub fn load(&self) -> Packet {
        if let Alignment::Straddling = self.alignment {
            return self.load_straddling();
        }
        if !self.is_in_row {
            return [0; 4];
        }
        // SAFETY: see the type.
        unsafe {
            if self.is_aligned() {
                return load_bytes(self.bytes(), self.address);
            }
            let mut packet = [0; 4];
            for lane in 0..E::LANES {
                if lane < self.len {
                    let [bits, ..] = load_bytes(E::BYTES, self.lane_address(lane));
                    packet[lane / E::PER_WORD] |= bits << Self::lane_shift(lane);
                }
            }
            packet
        }
    }

    /// Two wide loads and some shifts cost the cache a quarter of what a load for each element does.
    fn load_straddling(&self) -> Packet {
        let offset = self.address as u32 % 16;
        let packet = |index: u64, is_touched: bool| {
            Run {
                address: (self.address & !15) + 16 * index,
                is_in_row: self.is_in_row & is_touched,
                alignment: Alignment::Certain,
                ..*self
            }
            .load()
        };
        straddle::<E>(packet(0, true), packet(1, offset != 0), offset)
    }

    pub fn store(&self, packet: Packet) {
        if !self.is_in_row {
            return;
        }
        // SAFETY: see the type.
        unsafe {
            if self.is_aligned() {
                return store_bytes(self.bytes(), self.address, packet);
            }
            for lane in 0..E::LANES {
                if lane < self.len {
                    let bits = packet[lane / E::PER_WORD] >> Self::lane_shift(lane);
                    store_bytes(E::BYTES, self.lane_address(lane), [bits; 4]);
                }
            }
        }
    }

    pub fn is_aligned(&self) -> bool {
        match self.alignment {
            Alignment::Certain => true,
            Alignment::Likely => {
                self.stride == 1 && self.address.is_multiple_of(self.bytes() as u64)
            }
            Alignment::Elementwise | Alignment::Straddling => false,
        }
    }

    fn bytes(&self) -> usize {
        self.len * E::BYTES
    }

    pub fn lane_address(&self, lane: usize) -> u64 {
        let offset = self.stride.wrapping_mul((lane * E::BYTES) as i64);
        self.address.wrapping_add_signed(offset)
    }

    fn lane_shift(lane: usize) -> usize {
        lane % E::PER_WORD * E::BYTES * 8
    }
}

/// The 16 bytes from `offset` on, a multiple of `E`'s size, in two packets that lie side by side.
pub(super) fn straddle<E: Element>(
    [a, b, c, d]: Packet,
    [e, f, g, h]: Packet,
    offset: u32,
) -> Packet {
    // Registers cannot be indexed, so each bit of the offset is a round of selects.
    let [a, b, c, d, e, f] = if offset & 8 == 0 {
        [a, b, c, d, e, f]
    } else {
        [c, d, e, f, g, h]
    };
    let words = if offset & 4 == 0 {
        [a, b, c, d, e]
    } else {
        [b, c, d, e, f]
    };
    let selector = match E::BYTES {
        1 => 0x3210 + 0x1111 * (offset & 3),
        _ if offset & 2 == 0 => 0x3210,
        _ => 0x5432,
    };
    array::from_fn(|word| match E::BYTES {
        4 => words[word],
        _ => convert::permute_bytes(words[word], words[word + 1], selector),
    })
}

unsafe fn load_bytes(bytes: usize, address: u64) -> Packet {
    // SAFETY: the caller vouches for the address.
    unsafe {
        match bytes {
            1 => global::load::<1>(address),
            2 => global::load::<2>(address),
            4 => global::load::<4>(address),
            _ => global::load::<16>(address),
        }
    }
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
