//! Brings the fringe of a row into a stash.
//!
//! The narrowest background copy is a word, so a 16-bit element comes with its neighbour. An
//! operand's very last element may have none, and takes an ordinary load.

use super::{Line, Span, span::FRINGE_LANES};
use crate::{
    device::{copy, shared},
    element::{F32, Float},
    vector::Vector,
};
use core::cell::Cell;

/// Where a stash puts the elements that it has loaded, not copied.
pub(super) enum Loaded {
    /// With the others. The thread waits for the load, which hardly counts among many turns.
    InSlot,
    /// In a kernel of one turn. Their words of the slot are 0, and so are the other lanes here.
    InRegisters([Cell<u32>; FRINGE_LANES]),
}

impl Loaded {
    pub fn bits(&self) -> [u32; FRINGE_LANES] {
        match self {
            Self::InSlot => [0; FRINGE_LANES],
            Self::InRegisters([head, tail]) => [head.get(), tail.get()],
        }
    }
}

impl Line {
    /// Starts to copy a span of the fringe into `slot`.
    ///
    /// # Safety
    /// The slot is this thread's, and is not read before the copies have been waited for.
    pub(super) unsafe fn fetch_fringe<T: Float>(self, span: Span<T>, slot: u32, loaded: &Loaded) {
        // SAFETY: the caller makes the same promise.
        unsafe {
            match self.format.is_wide::<T>() {
                true => self.fetch_elements::<F32, T>(span, slot, loaded),
                false => self.fetch_elements::<T, T>(span, slot, loaded),
            }
        }
    }

    /// What [`Self::fetch_fringe`] has brought, given the bits that it has loaded.
    ///
    /// # Safety
    /// The slot is this thread's, and the copies have been waited for.
    pub(super) unsafe fn fetched_fringe<T: Float>(
        self,
        span: Span<T>,
        slot: u32,
        loaded: [u32; FRINGE_LANES],
    ) -> Vector<T> {
        // The lanes are an even number of columns apart, so both are in the same half of a word.
        let bytes_before = self.element::<T, T>(span, 0).address as u32 & (4 - T::BYTES as u32);
        Vector::from_fn(|lane| {
            // SAFETY: the caller vouches for the slot.
            let word = || unsafe { shared::load_word(slot + 4 * lane as u32) };
            match lane {
                FRINGE_LANES.. => 0.0,
                _ if self.format.is_wide::<T>() => F32::unpack(word(), 0),
                _ => T::unpack(word() >> (8 * bytes_before) | loaded[lane], 0),
            }
        })
    }

    unsafe fn fetch_elements<E: Float, T: Float>(self, span: Span<T>, slot: u32, loaded: &Loaded) {
        // The low half of an address is enough, since any element may be loaded. None lies at 1.
        let alone = if self.end.is_multiple_of(4) {
            1
        } else {
            (self.end as u32).wrapping_sub(2)
        };
        for lane in 0..FRINGE_LANES {
            let (element, word) = (self.element::<E, T>(span, lane), slot + 4 * lane as u32);
            let is_alone = E::BYTES == 2 && element.is_in_row & (element.address as u32 == alone);
            // SAFETY: the caller vouches for the slot. The word of an element that is not alone lies
            // in its allocation, which is aligned to 4 bytes. Another thread may write the
            // word's other half, which is never used.
            unsafe {
                match loaded {
                    Loaded::InSlot if is_alone => {
                        shared::store_word(word, element.load()[0]);
                        continue;
                    }
                    Loaded::InRegisters(bits) if is_alone => bits[lane].set(element.load()[0]),
                    _ => {}
                }
                copy::start_word(word, element.address & !3, element.is_in_row & !is_alone);
            }
        }
    }
}
