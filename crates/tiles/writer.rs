//! A warp's way between its fragments and global memory.

use crate::{Factor, Fragment, Input, Output, Packets, Rounded};
use core::array;
use rowfuse_device::{
    hint, mma, shared,
    tma::{self, TensorMap, swizzled},
    warp,
};
use rowfuse_rows::Float;

/// A fragment in 16 bits, on its way to TMA.
#[derive(Clone, Copy)]
struct Packed {
    words: [u32; 16],
    place: [u32; 2],
    map: TensorMap,
    is_due: bool,
}

impl Packed {
    const NONE: Self = Self {
        words: [0; _],
        place: [0; _],
        // SAFETY: it is never used.
        map: unsafe { TensorMap::new(0) },
        is_due: false,
    };
}

/// A warp's way between its fragments and global memory. All its lanes make each call together.
///
/// Where a tile's warps all end it at once, so do all blocks, and L2 cannot take that much. So what
/// a warp's buffers have no room for waits in registers, and leaves during the next tile's steps.
pub struct Writer {
    /// The shared memory through which TMA stores: the first of `buffers`, which take turns.
    first: u32,
    buffers: u32,
    boxes_sent: u32,
    /// The calls of `store` in this tile.
    stores: u32,
    /// How many fragments may wait.
    room: u32,
    waiting: [Packed; Self::MOST_WAITING],
}

impl Writer {
    pub(crate) const BUFFER_BYTES: u32 = Fragment::ROWS * tma::ROW_BYTES;
    pub(crate) const MOST_WAITING: usize = 2;

    /// One that stores from the registers.
    pub(crate) const DIRECT: Self = Self {
        first: 0,
        buffers: 0,
        boxes_sent: 0,
        stores: 0,
        room: 0,
        waiting: [Packed::NONE; _],
    };

    /// Up to `waiting` fragments may wait.
    ///
    /// # Safety
    /// One or two buffers from `first` on are aligned for TMA, and are this warp's alone.
    #[inline(always)]
    pub(crate) unsafe fn through(first: u32, buffers: u32, waiting: u32) -> Self {
        let room = waiting.min(Self::MOST_WAITING as u32);
        Self {
            first,
            buffers,
            room,
            ..Self::DIRECT
        }
    }

    /// Rounds a fragment and stores it at its place, but for what lies beyond the edges. Two stores
    /// to one place land in no set order.
    #[inline(always)]
    pub fn store<T: Float>(&mut self, output: &Output<T>, fragment: Fragment) {
        let slot = self.next_slot();
        self.put(output, fragment, slot);
    }

    /// A tile's first stores have the buffers, and the next ones wait.
    #[inline(always)]
    fn next_slot(&mut self) -> u32 {
        self.stores += 1;
        (self.stores - 1).wrapping_sub(self.buffers)
    }

    /// The same for a store that only some calls of an epilogue make. It never waits in registers.
    #[inline(always)]
    pub fn store_now<T: Float>(&mut self, output: &Output<T>, fragment: Fragment) {
        self.put(output, fragment, u32::MAX);
    }

    /// Whether the engine stores by TMA, as Hopper's does.
    pub fn can_send(&self) -> bool {
        self.buffers > 0
    }

    /// As [`store`](Self::store), in less code. It does nothing if `output` is empty, and else panics unless
    /// this [can send](Self::can_send), the matrix [is aligned](Input::is_aligned), and the place too.
    #[inline(always)]
    pub fn send<T: Float>(&mut self, output: &Output<T>, Rounded { words, place, .. }: Rounded<T>) {
        let is_due = !output.as_input().is_empty();
        assert!(
            !is_due
                | self.can_send() & (T::BYTES == 2) & output.0.has_map & place[1].is_multiple_of(8),
            "TMA cannot store this fragment"
        );
        let slot = self.next_slot();
        self.hand_in(
            Packed {
                words,
                place,
                map: output.0.map,
                is_due,
            },
            slot,
        );
    }

    /// As [`Input::add_to`], but in whole packets. It panics unless a matrix of 16-bit values
    /// [is aligned](Input::is_aligned).
    #[inline(always)]
    pub fn add<T: Float>(&mut self, input: &Input<T>, sums: Fragment) -> Fragment {
        let place = sums.place;
        if T::BYTES != 2 || self.buffers == 0 {
            return input.add_to(sums);
        }
        let packets = input.packets(Packets::place_in(place)).packets;
        let (buffer, lane) = (self.idle_buffer(), hint::unhoisted(warp::lane_id()));
        for (index, &packet) in (0..).zip(&packets) {
            // SAFETY: the packet is in the buffer.
            unsafe { shared::store(buffer + swizzled(4 * index + lane / 8, lane % 8), packet) };
        }
        warp::sync_warp();
        let words = [0, 2, 4, 6].map(|first| {
            // SAFETY: as above.
            unsafe { mma::load_matrices(buffer + swizzled(lane % 16, first + lane / 16), false) }
        });
        let values = array::from_fn(|at| T::unpack(words[at / 8][at / 2 % 4], at % 2));
        sums + Fragment { values, place }
    }

    /// Rounds a fragment, and lays it out by rows.
    #[inline(always)]
    pub fn packets<T: Factor>(&mut self, fragment: Fragment) -> Packets {
        let (words, lane) = (fragment.pack::<T>(), hint::unhoisted(warp::lane_id()));
        let packets = if self.buffers == 0 {
            // The lane that has a word cannot know which of its eight is wanted, so it offers each.
            let word = |index: usize, word: usize| {
                let owner = (index as u32 % 2 * 4 + lane / 8) * 4 + word as u32;
                (0..8).fold(0, |kept, at| {
                    let offered = warp::warp_shuffle_idx(words[2 * at + index / 2], owner);
                    if at as u32 == lane % 8 { offered } else { kept }
                })
            };
            array::from_fn(|index| array::from_fn(|at| word(index, at)))
        } else {
            let buffer = self.idle_buffer();
            Self::fill(buffer, words);
            warp::sync_warp();
            // SAFETY: the packets are in the buffer.
            [0, 4, 8, 12]
                .map(|row| unsafe { shared::load(buffer + swizzled(row + lane / 8, lane % 8)) })
        };
        let place = Packets::place_in(fragment.place);
        Packets { packets, place }
    }

    /// The next buffer, once nothing reads it.
    #[inline(always)]
    fn idle_buffer(&self) -> u32 {
        match self.buffers {
            1 => tma::wait_for_stores::<0>(),
            _ => tma::wait_for_stores::<1>(),
        }
        warp::sync_warp();
        self.first + self.boxes_sent % self.buffers * Self::BUFFER_BYTES
    }

    #[inline(always)]
    fn fill(buffer: u32, words: [u32; 16]) {
        let lane = warp::lane_id();
        for (square, words) in (0..).zip(words.as_chunks().0) {
            let row = buffer + swizzled(lane % 16, 2 * square + lane / 16);
            // SAFETY: the row is in the buffer.
            unsafe { mma::store_matrices(row, *words) };
        }
    }

    #[inline(always)]
    fn put<T: Float>(&mut self, output: &Output<T>, fragment: Fragment, slot: u32) {
        let is_boxed = output.0.has_map && fragment.place[1].is_multiple_of(8);
        if T::BYTES != 2 || self.buffers == 0 || self.room == 0 && !is_boxed {
            return output.store(&fragment);
        }
        if !is_boxed {
            output.store(&fragment);
        }
        // Also after a direct store, or the slot's last values would hold their registers till here.
        let packed = Packed {
            words: fragment.pack::<T>(),
            place: fragment.place,
            map: output.0.map,
            is_due: is_boxed,
        };
        self.hand_in(packed, slot);
    }

    #[inline(always)]
    fn hand_in(&mut self, packed: Packed, slot: u32) {
        match slot {
            0 if self.room > 0 => self.waiting[0] = packed,
            1 if self.room > 1 => self.waiting[1] = packed,
            _ => self.start(packed),
        }
    }

    /// Sends the fragment that waits in `slot`, if there is one.
    #[inline(always)]
    pub(crate) fn flush(&mut self, slot: usize) {
        self.start(self.waiting[slot]);
        self.waiting[slot].is_due = false;
    }

    /// Sends all that wait, before a tile's stores or the block's end.
    #[inline(always)]
    pub(crate) fn flush_all(&mut self) {
        self.stores = 0;
        for slot in 0..Self::MOST_WAITING {
            self.flush(slot);
        }
    }

    #[inline(always)]
    fn start(&mut self, packed: Packed) {
        if !packed.is_due {
            return;
        }
        let buffer = self.idle_buffer();
        self.boxes_sent += 1;
        Self::fill(buffer, packed.words);
        tma::fence();
        warp::sync_warp();
        // SAFETY: the buffer holds a box of an output's map.
        unsafe { tma::store(packed.map, packed.place, buffer, warp::lane_id() == 0) };
    }
}
