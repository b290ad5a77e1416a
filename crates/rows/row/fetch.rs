//! Brings a thread's spans of a row into its slots.
//!
//! The narrowest asynchronous copy is a word. So each lane of the fringe gets a word of the slot, and
//! a 16-bit element lies in the same half of it as in device memory.

use super::{Line, Span, Spans, run::Alignment, span::FRINGE_LANES};
use crate::{
    element::{Element, F32, Float},
    vector::Vector,
};
use core::array;
use rowfuse_device::{
    copy::{self, Route},
    shared,
};

impl Line {
    /// Brings the packed `spans` into their `slots`: in the background, if they are aligned.
    ///
    /// # Safety
    /// The slots that the format fills are this thread's, and are not read before the copies have
    /// been waited for.
    pub(super) unsafe fn fetch<T: Float>(
        self,
        spans: Spans<T>,
        slots: impl Fn(Span<T>) -> [u32; 2],
        route: Route,
    ) {
        // SAFETY: the caller makes the same promise.
        unsafe {
            match self.format.is_wide::<T>() {
                // The two packets are the halves of one 32-byte sector.
                true => self.fetch_as::<F32, T, 2>(spans, slots, Route::ThroughL1),
                false => self.fetch_as::<T, T, 1>(spans, slots, route),
            }
        }
    }

    unsafe fn fetch_as<E: Element, T: Float, const PACKETS: usize>(
        self,
        spans: Spans<T>,
        slots: impl Fn(Span<T>) -> [u32; 2],
        route: Route,
    ) {
        if self.is_aligned(spans) {
            let start = |span, index| {
                let run = self.run::<E, T>(span, index);
                // SAFETY: the caller vouches for the slot, and the view for the row.
                unsafe {
                    match (route, slots(span)[index]) {
                        (Route::PastL1, slot) => {
                            copy::start_predicated(slot, run.address, run.is_in_row)
                        }
                        (_, slot) => copy::start(slot, run.address, run.is_in_row, route),
                    }
                }
            };
            spans.for_each_packed(
                |_| (),
                |span, ()| (0..PACKETS).for_each(|index| start(span, index)),
            );
        } else {
            let line = self.with(Alignment::Elementwise);
            let load = |span| -> [_; PACKETS] {
                array::from_fn(|index| line.run::<E, T>(span, index).load())
            };
            spans.for_each_packed(load, |span, packets| {
                // SAFETY: the caller vouches for the slots.
                (0..PACKETS)
                    .for_each(|index| unsafe { shared::store(slots(span)[index], packets[index]) })
            });
        }
    }

    /// Starts to copy a span of the fringe into `slot`.
    ///
    /// # Safety
    /// The slot is this thread's, and is not read before the copies have been waited for.
    pub(super) unsafe fn fetch_fringe<T: Float>(self, span: Span<T>, slot: u32) {
        // SAFETY: the caller makes the same promise.
        unsafe {
            match self.format.is_wide::<T>() {
                true => self.fetch_elements::<F32, T>(span, slot),
                false => self.fetch_elements::<T, T>(span, slot),
            }
        }
    }

    /// What [`Self::fetch_fringe`] has brought.
    ///
    /// # Safety
    /// The slot is this thread's, and the copies have been waited for.
    pub(super) unsafe fn fetched_fringe<T: Float>(self, span: Span<T>, slot: u32) -> Vector<T> {
        let shift = self.bits_before::<T, T>(span);
        Vector::from_fn(|lane| {
            // SAFETY: the caller vouches for the slot.
            let word = || unsafe { shared::load_word(slot + 4 * lane as u32) };
            match lane {
                FRINGE_LANES.. => 0.0,
                _ if self.format.is_wide::<T>() => F32::unpack(word(), 0),
                _ => T::unpack(word() >> shift, 0),
            }
        })
    }

    unsafe fn fetch_elements<E: Float, T: Float>(self, span: Span<T>, slot: u32) {
        let element = |lane| self.element::<E, T>(span, lane);
        let word = |lane: usize| slot + 4 * lane as u32;
        if E::BYTES == 2 && self.may_end_in_half_a_word(span.width) {
            let shift = self.bits_before::<E, T>(span);
            let loaded: [_; FRINGE_LANES] = array::from_fn(|lane| element(lane).load()[0] << shift);
            // SAFETY: the caller vouches for the slot.
            (0..FRINGE_LANES)
                .for_each(|lane| unsafe { shared::store_word(word(lane), loaded[lane]) });
        } else {
            for lane in 0..FRINGE_LANES {
                let element = element(lane);
                // SAFETY: the caller vouches for the slot. The whole word lies in the allocation, which
                // is aligned to 4 bytes. Another thread may write its other half, which is never used.
                unsafe { copy::start_word(word(lane), element.address & !3, element.is_in_row) }
            }
        }
    }

    /// Whether this row of 16-bit elements may hold the last of its operand, with no neighbour. A copy
    /// of half a word would do for that, but compute-sanitizer takes it for a whole one.
    fn may_end_in_half_a_word(self, columns: u32) -> bool {
        // The low half of an address is enough, since any row may take ordinary loads.
        let is_last = (self.address as u32).wrapping_add(2 * columns) == self.end as u32;
        !self.end.is_multiple_of(4) & (is_last | (self.stride != 1))
    }

    /// Where the lanes lie in their words. They are an even number of columns apart.
    fn bits_before<E: Float, T: Float>(self, span: Span<T>) -> u32 {
        8 * (self.element::<E, T>(span, 0).address as u32 & (4 - E::BYTES as u32))
    }
}
