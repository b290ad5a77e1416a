//! Views of device memory that check their bounds. They hold all the `unsafe` of these kernels.
//!
//! Whoever launches a kernel vouches that its views cover live, aligned memory, and that no output
//! overlaps another view, other than element for element. Each body writes an element from one thread only.

use rowfuse_device::{Packet, WARP_SIZE, global, shared, thread, warp};
use rowfuse_rows::Float;

/// The shared memory that `block_reduce` needs.
pub const REDUCE_SHARED_BYTES: u32 = 4 * WARP_SIZE;

/// The place of this thread in a grid of one dimension, with fewer than 2^32 threads.
pub(super) fn thread_in_grid() -> u32 {
    thread::block_idx_x() * thread::block_dim_x() + thread::thread_idx_x()
}

/// Consecutive 16-byte packets. Outside them, a read gives zeros and a write does nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Packets {
    pub address: u64,
    pub len: u32,
}

impl Packets {
    /// The first `len` packets, or all if there are fewer.
    pub(super) fn take(self, len: u32) -> Self {
        let len = self.len.min(len);
        Self { len, ..self }
    }

    pub(super) fn get(self, index: u32, evicts_last: bool) -> Packet {
        if index >= self.len {
            return [0; 4];
        }
        let address = self.address + 16 * u64::from(index);
        // SAFETY: the packet is in bounds.
        unsafe {
            match evicts_last {
                true => global::load_evicting_last(address),
                false => global::load::<16>(address),
            }
        }
    }

    pub(super) fn prefetch(self, index: u32) {
        if index < self.len {
            global::prefetch(self.address + 16 * u64::from(index));
        }
    }

    pub(super) fn set(self, index: u32, packet: Packet) {
        if index < self.len {
            // SAFETY: the packet is in bounds.
            unsafe { global::store::<16>(self.address + 16 * u64::from(index), packet) }
        }
    }
}

/// One i32 that any thread may set to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Flag {
    pub address: u64,
}

impl Flag {
    pub(super) fn raise(self) {
        // SAFETY: the flag is live, and atomics do not race.
        unsafe { global::atomic_max(self.address, 1) }
    }
}

/// Elements of 1, 2 or 4 bytes, in rows and columns. A stride of 0 repeats them along that axis.
/// Outside the table, a read gives zero and a write does nothing. The default table is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Table {
    pub address: u64,
    /// In bytes.
    pub row_stride: u64,
    /// In bytes.
    pub column_stride: u64,
    pub rows: u32,
    pub columns: u32,
    pub element_bytes: u32,
}

/// A row and a column, or a step in both.
pub(super) type Place = (u32, u32);

impl Table {
    /// The bits of `COUNT` elements that lie `step` apart. They are decoded separately, so that all
    /// the reads start before the thread waits for one.
    pub(super) fn read<const COUNT: usize>(self, first: Place, step: Place) -> [u32; COUNT] {
        let addresses = self.locate::<COUNT>(first, step);
        let read_with = |load: unsafe fn(u64) -> Packet| {
            // SAFETY: the element is in bounds, and `load` is of its size.
            addresses.map(|address| address.map_or(0, |address| unsafe { load(address)[0] }))
        };
        match self.element_bytes {
            0 => [0; COUNT],
            1 => read_with(global::load::<1>),
            2 => read_with(global::load::<2>),
            _ => read_with(global::load::<4>),
        }
    }

    pub(super) fn write<const COUNT: usize>(self, first: Place, step: Place, bits: [u32; COUNT]) {
        let addresses = self.locate::<COUNT>(first, step);
        let write_with = |store: unsafe fn(u64, Packet)| {
            for (address, bits) in addresses.iter().zip(&bits) {
                if let Some(address) = address {
                    // SAFETY: the element is in bounds, and `store` is of its size.
                    unsafe { store(*address, [*bits; 4]) }
                }
            }
        };
        match self.element_bytes {
            1 => write_with(global::store::<1>),
            2 => write_with(global::store::<2>),
            _ => write_with(global::store::<4>),
        }
    }

    /// The value of an element that is an f32 if it has 4 bytes, else a `T`.
    pub(super) fn decode<T: Float>(self, bits: u32) -> f32 {
        match self.element_bytes {
            4 => f32::from_bits(bits),
            _ => T::unpack(bits, 0),
        }
    }

    pub(super) fn encode<T: Float>(self, value: f32) -> u32 {
        match self.element_bytes {
            4 => value.to_bits(),
            _ => T::pack(&[value; 2]),
        }
    }

    pub(super) fn bits(self, place: Place) -> u32 {
        self.read::<1>(place, (0, 0))[0]
    }

    pub(super) fn set_bits(self, place: Place, bits: u32) {
        self.write(place, (0, 0), [bits]);
    }

    pub(super) fn get<T: Float>(self, place: Place) -> f32 {
        self.decode::<T>(self.bits(place))
    }

    pub(super) fn set<T: Float>(self, place: Place, value: f32) {
        self.set_bits(place, self.encode::<T>(value));
    }

    fn locate<const COUNT: usize>(self, first: Place, step: Place) -> [Option<u64>; COUNT] {
        let offset = |(row, column): Place| {
            u64::from(row) * self.row_stride + u64::from(column) * self.column_stride
        };
        let (start, stride) = (self.address + offset(first), offset(step));
        core::array::from_fn(|index| {
            let (row, column) = (
                first.0 + index as u32 * step.0,
                first.1 + index as u32 * step.1,
            );
            (row < self.rows && column < self.columns).then_some(start + index as u64 * stride)
        })
    }
}

/// Combines one value from each thread of the block. A kernel calls it once, from every thread.
pub(super) fn block_reduce(value: f32, neutral: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let across_warp = |value| {
        let exchange = |value, step: u32| combine(value, warp::warp_shuffle_xor(value, 1 << step));
        (0..WARP_SIZE.ilog2()).fold(value, exchange)
    };
    let (lane, slots) = (warp::lane_id(), shared::base());
    let of_warp = across_warp(value);
    if lane == 0 {
        let slot = slots + 4 * (thread::thread_idx_x() / WARP_SIZE);
        // SAFETY: each warp has a slot of its own in `REDUCE_SHARED_BYTES`.
        unsafe { shared::store_word(slot, of_warp.to_bits()) }
    }
    thread::sync_threads();
    across_warp(if lane < thread::block_dim_x() / WARP_SIZE {
        // SAFETY: warp number `lane` wrote this slot before the barrier.
        f32::from_bits(unsafe { shared::load_word(slots + 4 * lane) })
    } else {
        neutral
    })
}
