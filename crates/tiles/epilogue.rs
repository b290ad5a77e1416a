//! What happens to the sums.

use crate::{Fragment, Output, PANEL, Tile};
use core::array;
use rowfuse_device::{
    mma,
    tma::{self, TensorMap},
    warp,
    wgmma::Sums,
};
use rowfuse_rows::Float;

/// Takes a tile's sums, while they are still in registers. Any closure of a [`Fragment`] and a
/// [`Writer`] is one.
pub trait Epilogue {
    /// `strip` is 16 rows of the tile, from left to right: a fragment for each panel of `b`. All the
    /// lanes of a warp call this together. The tile may reach beyond the result's edges.
    fn finish<const PANELS: usize>(
        &self,
        tile: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    );
}

impl<F: Fn(Fragment, &mut Writer)> Epilogue for F {
    #[inline(always)]
    fn finish<const PANELS: usize>(
        &self,
        _: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    ) {
        for fragment in &strip {
            self(*fragment, writer);
        }
    }
}

/// The fragments of the strip that starts `down` rows into a tile.
#[inline(always)]
pub(crate) fn strip<const PANELS: usize>(
    tile: &Tile,
    down: u32,
    sums: &[Sums; PANELS],
) -> [Fragment; PANELS] {
    array::from_fn(|panel| Fragment {
        values: sums[panel],
        place: [tile.row + down, tile.column + panel as u32 * PANEL],
    })
}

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

/// A warp's way to global memory.
///
/// All blocks end their tiles at about the same time, and L2 cannot take that much at once. So what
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

    /// For tiles of `fragments` each.
    ///
    /// # Safety
    /// One or two buffers from `first` on are aligned for TMA, and are this warp's alone.
    #[inline(always)]
    pub(crate) unsafe fn through(first: u32, buffers: u32, fragments: u32) -> Self {
        let room = (fragments - buffers).min(Self::MOST_WAITING as u32);
        Self {
            first,
            buffers,
            room,
            ..Self::DIRECT
        }
    }

    /// Rounds a fragment and stores it at its place, but for what lies beyond the edges. All the
    /// lanes of the warp call this together. Two stores to one place land in no set order.
    #[inline(always)]
    pub fn store<T: Float>(&mut self, output: &Output<T>, fragment: Fragment) {
        let slot = self.stores.wrapping_sub(self.buffers);
        self.stores += 1;
        let is_boxed = output.0.has_map && fragment.place[1].is_multiple_of(8);
        if T::BYTES != 2 || self.buffers == 0 {
            return output.store(&fragment);
        }
        if !is_boxed {
            output.store(&fragment);
        }
        // Also after a direct store, or the slot's last values would hold their registers till here.
        let packed = Packed {
            words: array::from_fn(|word| T::pack(&fragment.values[2 * word..])),
            place: fragment.place,
            map: output.0.map,
            is_due: is_boxed,
        };
        match slot {
            0 if self.room > 0 => self.waiting[0] = packed,
            1 if self.room > 1 => self.waiting[1] = packed,
            _ => self.send(packed),
        }
    }

    /// Sends the fragment that waits in `slot`, if there is one.
    #[inline(always)]
    pub(crate) fn flush(&mut self, slot: usize) {
        self.send(self.waiting[slot]);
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
    fn send(&mut self, packed: Packed) {
        if !packed.is_due {
            return;
        }
        let (lane, turn) = (warp::lane_id(), self.boxes_sent % self.buffers);
        let buffer = self.first + turn * Self::BUFFER_BYTES;
        self.boxes_sent += 1;
        match self.buffers {
            1 => tma::wait_for_stores::<0>(),
            _ => tma::wait_for_stores::<1>(),
        }
        warp::sync_warp();
        for (square, words) in (0..).zip(packed.words.as_chunks().0) {
            let row = buffer + tma::swizzled(lane % 16, 2 * square + lane / 16);
            // SAFETY: the row is in the buffer.
            unsafe { mma::store_matrices(row, *words) };
        }
        tma::fence();
        warp::sync_warp();
        // SAFETY: the buffer holds a box of an output's map.
        unsafe { tma::store(packed.map, packed.place, buffer, lane == 0) };
    }
}
