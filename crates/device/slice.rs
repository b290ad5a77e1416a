//! Views of memory that check their bounds.
//!
//! Their accesses are instructions that the compiler cannot see into. So a race between threads
//! gives a wrong value, and never undefined behaviour. That is also why there is no `x[i]`: it would
//! be a reference, to memory that another thread or stream may be writing.

use crate::{Packet, atomic::Word, flag, global, shared};
use bytemuck::{Pod, bytes_of, bytes_of_mut};
use core::{array, marker::PhantomData, ops::Deref};

/// Elements of global memory that a kernel reads. A launch makes one of `&buffer`.
///
/// An element has 1, 2, 4, 8 or 16 bytes, and moves in one access: `[f32; 4]` is CUDA's `float4`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Slice<T> {
    address: u64,
    len: u64,
    element: PhantomData<T>,
}

impl<T: Pod> Slice<T> {
    /// # Safety
    /// While a kernel has it, `len` elements from `address` on are live, and aligned to their size.
    pub unsafe fn new(address: u64, len: usize) -> Self {
        Self {
            address,
            len: len as u64,
            element: PhantomData,
        }
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.len as usize
    }

    /// Whether there is none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Reads an element. It panics if there is no such one, which on a GPU is a trap.
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn get(self, index: usize) -> T {
        blame_caller!();
        let address = self.address_of(index);
        // SAFETY: the element is in bounds.
        unpacked(unsafe {
            match size_of::<T>() {
                1 => global::load::<1>(address),
                2 => global::load::<2>(address),
                4 => global::load::<4>(address),
                8 => global::load::<8>(address),
                _ => global::load::<16>(address),
            }
        })
    }

    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn address_of(self, index: usize) -> u64 {
        const { assert!(size_of::<T>().is_power_of_two() && size_of::<T>() <= 16) }
        check_bounds(index, self.len());
        self.address + (index * size_of::<T>()) as u64
    }
}

/// Elements of global memory that a kernel reads and writes. A launch makes one of `&mut buffer`.
///
/// ```
/// use rowfuse_device::{Slice, SliceMut, kernel, thread};
/// # use rowfuse_runtime::*;
///
/// kernel! {
///     fn histogram(bytes: Slice<u8>, counts: SliceMut<u32>) {
///         let index = thread::index_1d();
///         if index < bytes.len() {
///             counts.fetch_add(bytes.get(index).into(), 1);
///         }
///     }
/// }
///
/// let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let bytes = Buffer::from_slice(&stream, &[2, 0, 2])?;
/// let mut counts = Buffer::zeros(&stream, 3)?;
/// stream.launch(&histogram, Grid::new(1, 32), (&bytes, &mut counts))?;
/// assert_eq!(counts.to_vec(&stream)?, [1, 0, 2]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct SliceMut<T>(Slice<T>);

impl<T: Pod> SliceMut<T> {
    /// # Safety
    /// As for [`Slice::new`], and the kernel may write the elements.
    pub unsafe fn new(address: u64, len: usize) -> Self {
        // SAFETY: the caller makes the same promise.
        Self(unsafe { Slice::new(address, len) })
    }

    /// Writes an element. It panics if there is no such one, which on a GPU is a trap.
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn set(self, index: usize, value: T) {
        blame_caller!();
        let (address, packet) = (self.address_of(index), packed(value));
        // SAFETY: the element is in bounds.
        unsafe {
            match size_of::<T>() {
                1 => global::store::<1>(address, packet),
                2 => global::store::<2>(address, packet),
                4 => global::store::<4>(address, packet),
                8 => global::store::<8>(address, packet),
                _ => global::store::<16>(address, packet),
            }
        }
    }

    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub(crate) fn word(self, index: usize) -> Word {
        Word::global(self.address_of(index))
    }
}

impl SliceMut<i32> {
    /// [Raises](flag::raise) the first element as a flag, if there is one.
    #[inline(always)]
    pub fn raise_flag(self) {
        if !self.is_empty() {
            // SAFETY: the slice has that word.
            unsafe { flag::raise(self.address) }
        }
    }
}

impl<T> Deref for SliceMut<T> {
    type Target = Slice<T>;

    fn deref(&self) -> &Slice<T> {
        &self.0
    }
}

/// Elements of the block's shared memory, from [`shared::slice`]. One thread's write and another's
/// access need a [`sync_threads`](crate::thread::sync_threads) between them.
///
/// ```
/// use rowfuse_device::{SliceMut, kernel, shared, thread};
/// # use rowfuse_runtime::*;
///
/// kernel! {
///     fn reverse(values: SliceMut<f32>) {
///         let (tile, me) = (shared::slice::<f32>(), thread::thread_idx_x() as usize);
///         tile.set(me, values.get(me));
///         thread::sync_threads();
///         values.set(me, tile.get(values.len() - 1 - me));
///     }
/// }
///
/// let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let mut values = Buffer::from_slice(&stream, &[1.0, 2.0, 3.0])?;
/// stream.launch(&reverse, Grid::new(1, 3).with_shared_bytes(12), (&mut values,))?;
/// assert_eq!(values.to_vec(&stream)?, [3.0, 2.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct SharedSlice<T> {
    address: u32,
    len: u32,
    element: PhantomData<T>,
}

impl<T: Pod> SharedSlice<T> {
    const BYTES: u32 = size_of::<T>() as u32;

    pub(crate) fn whole() -> Self {
        Self::at(shared::base(), shared::size() / Self::BYTES)
    }

    pub(crate) fn at(address: u32, len: u32) -> Self {
        const { assert!(Self::BYTES.is_power_of_two() && Self::BYTES <= 16) }
        Self {
            address,
            len,
            element: PhantomData,
        }
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.len as usize
    }

    /// Whether there is none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first `len` elements, and the rest. It panics if there are fewer.
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn split_at(self, len: usize) -> (Self, Self) {
        if len > 0 {
            self.address_of(len - 1);
        }
        let len = len as u32;
        let rest = Self {
            address: self.address + len * Self::BYTES,
            len: self.len - len,
            ..self
        };
        (Self { len, ..self }, rest)
    }

    /// Reads an element. It panics if there is no such one.
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn get(self, index: usize) -> T {
        blame_caller!();
        let address = self.address_of(index);
        // SAFETY: the element is in bounds.
        unpacked(unsafe {
            match Self::BYTES {
                16 => shared::load(address),
                1 => [shared::load_narrow::<1>(address), 0, 0, 0],
                2 => [shared::load_narrow::<2>(address), 0, 0, 0],
                bytes => array::from_fn(|word| match 4 * word as u32 {
                    offset if offset < bytes => shared::load_word(address + offset),
                    _ => 0,
                }),
            }
        })
    }

    /// Writes an element. It panics if there is no such one.
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn set(self, index: usize, value: T) {
        blame_caller!();
        let (address, packet) = (self.address_of(index), packed(value));
        // SAFETY: the element is in bounds.
        unsafe {
            match Self::BYTES {
                16 => shared::store(address, packet),
                1 => shared::store_narrow::<1>(address, packet[0]),
                2 => shared::store_narrow::<2>(address, packet[0]),
                bytes => (0..bytes / 4)
                    .for_each(|word| shared::store_word(address + 4 * word, packet[word as usize])),
            }
        }
    }

    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub(crate) fn word(self, index: usize) -> Word {
        Word::shared(self.address_of(index))
    }

    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub(crate) fn address_of(self, index: usize) -> u32 {
        #[cfg(not(target_arch = "nvptx64"))]
        assert!(
            !self.is_empty() || shared::size() > 0,
            "the launch has no shared memory: see `Grid::with_shared_bytes`"
        );
        check_bounds(index, self.len());
        self.address + index as u32 * Self::BYTES
    }
}

#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
fn check_bounds(index: usize, len: usize) {
    assert!(index < len, "index {index} is not below {len}");
}

fn packed<T: Pod>(value: T) -> Packet {
    let mut packet = [0; 4];
    bytes_of_mut(&mut packet)[..size_of::<T>()].copy_from_slice(bytes_of(&value));
    packet
}

fn unpacked<T: Pod>(packet: Packet) -> T {
    bytemuck::pod_read_unaligned(&bytes_of(&packet)[..size_of::<T>()])
}
