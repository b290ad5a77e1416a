//! One reduction for every scope: shuffles within a warp, shared memory between warps, and
//! messages between the blocks of a cluster. It owns its scratch and barriers, adds in a fixed
//! order, and gives every thread the same bits.

use core::{array, cell::Cell};
use rowfuse_device::{Packet, WARP_SIZE, cluster, shared, thread, warp};

const PACKET_BYTES: u32 = 16;
const MBARRIER_BYTES: u32 = 8;
/// The scratch of [`over_block`]. It comes first, then two mbarriers, then two buffers.
pub const BLOCK_SCRATCH_BYTES: u32 = WARP_SIZE * PACKET_BYTES;

/// The shared memory that a [`Reducer`] takes.
pub fn scratch_bytes([threads, teams]: [u32; 2], cluster: u32) -> u32 {
    let parts = if threads <= WARP_SIZE && cluster == 1 {
        0
    } else {
        threads.div_ceil(WARP_SIZE) * cluster
    };
    BLOCK_SCRATCH_BYTES + 2 * MBARRIER_BYTES + 2 * teams * parts * PACKET_BYTES
}

/// A value of up to four floats that can be combined with others.
pub trait Combine: Copy {
    const IDENTITY: Self;
    const WORDS: usize;

    /// Swapping the two must not change a bit, or threads would disagree about the result.
    fn combine(self, other: Self) -> Self;
    fn word(self, index: usize) -> f32;
    fn from_words(word: impl Fn(usize) -> f32) -> Self;

    /// Does the work of [`over_lanes`]. A value that is dear to combine may know a cheaper way.
    fn over_lanes(mut self, width: u32) -> Self {
        let mut take = |distance| {
            let other = |index| warp::warp_shuffle_xor(self.word(index), distance);
            self = self.combine(Self::from_words(other));
        };
        if width >= WARP_SIZE {
            [16, 8, 4, 2, 1].into_iter().for_each(take);
        } else {
            let mut distance = width / 2;
            while distance > 0 {
                take(distance);
                distance /= 2;
            }
        }
        self
    }
}

#[derive(Clone, Copy)]
pub struct Sum<const N: usize>(pub [f32; N]);

impl<const N: usize> Combine for Sum<N> {
    const IDENTITY: Self = Self([0.0; N]);
    const WORDS: usize = N;

    fn combine(self, other: Self) -> Self {
        Self::from_words(|index| self.0[index] + other.0[index])
    }

    fn word(self, index: usize) -> f32 {
        self.0[index]
    }

    fn from_words(word: impl Fn(usize) -> f32) -> Self {
        Self(array::from_fn(word))
    }
}

/// The largest value. It skips NaN, and is minus infinity if there is no other.
///
/// ```
/// use rowfuse_rows::reduce::{Combine, Max, MaxMagnitude};
///
/// assert_eq!(Max::IDENTITY.combine(Max(-3.0)).combine(Max(-5.0)).0, -3.0);
/// assert_eq!(MaxMagnitude::IDENTITY.combine(MaxMagnitude(3.0)).0, 3.0);
/// ```
#[derive(Clone, Copy)]
pub struct Max(pub f32);

/// The largest of magnitudes, which are not negative. It skips NaN, and is 0 if there is no other.
#[derive(Clone, Copy)]
pub struct MaxMagnitude(pub f32);

macro_rules! largest {
    ($($name:ident from $identity:expr),*) => {$(
        impl Combine for $name {
            const IDENTITY: Self = Self($identity);
            const WORDS: usize = 1;

            fn combine(self, other: Self) -> Self {
                Self(self.0.max(other.0))
            }

            fn word(self, _: usize) -> f32 {
                self.0
            }

            fn from_words(word: impl Fn(usize) -> f32) -> Self {
                Self(word(0))
            }
        }
    )*};
}

largest!(Max from f32::NEG_INFINITY, MaxMagnitude from 0.0);

/// Combines within each group of `width` lanes, a power of two. The whole warp calls this.
pub fn over_lanes<R: Combine>(value: R, width: u32) -> R {
    value.over_lanes(width)
}

/// Combines over a block of whole warps in x and y, all of which calls this. It uses the first
/// [`BLOCK_SCRATCH_BYTES`] of shared memory, and panics if there are fewer.
///
/// ```
/// use rowfuse_device::{Slice, SliceMut, kernel, thread};
/// use rowfuse_rows::reduce::{self, Max};
/// # use rowfuse_runtime::*;
///
/// kernel! {
///     fn largest(values: Slice<f32>, out: SliceMut<f32>) {
///         let Max(found) = reduce::over_block(Max(values.get(thread::index_1d())));
///         if thread::index_1d() == 0 {
///             out.set(0, found);
///         }
///     }
/// }
///
/// let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let values: Vec<_> = (1..=64).map(|value| -value as f32).collect();
/// let (values, mut out) = (Buffer::from_slice(&stream, &values)?, Buffer::zeros(&stream, 1)?);
/// let grid = Grid::new(1, 64).with_shared_bytes(reduce::BLOCK_SCRATCH_BYTES);
/// stream.launch(&largest, grid, (&values, &mut out))?;
/// assert_eq!(out.to_vec(&stream)?, [-1.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn over_block<R: Combine>(value: R) -> R {
    assert!(
        shared::size() >= BLOCK_SCRATCH_BYTES,
        "the block has no room to reduce"
    );
    // SAFETY: that has just been checked.
    unsafe { over_block_unchecked(value) }
}

/// [`over_block`] with no check.
///
/// # Safety
/// The block has [`BLOCK_SCRATCH_BYTES`] of shared memory.
pub unsafe fn over_block_unchecked<R: Combine>(value: R) -> R {
    let threads = thread::block_dim_x() * thread::block_dim_y();
    let value = over_lanes(value, WARP_SIZE);
    if warp::lane_id() == 0 {
        // SAFETY: the slot is this warp's, and the barriers below fence it from its readers.
        unsafe { shared::store(shared::base() + warp_in_block() * PACKET_BYTES, pack(value)) }
    }
    thread::sync_threads();
    let total = over_slots(
        shared::base(),
        threads / WARP_SIZE,
        warp::lane_id(),
        WARP_SIZE,
    );
    thread::sync_threads();
    total
}

/// Combines over a team: the threads with one `thread_idx_y`, in every block of the cluster.
pub struct Reducer {
    cluster: u32,
    round: Cell<u32>,
    /// Whether all mbarriers of the cluster are known to be set up.
    is_ready: Cell<bool>,
    /// Whether to spend registers on a shorter path.
    pub(crate) is_hurried: bool,
}

impl Reducer {
    /// Every thread of the cluster calls this, once.
    ///
    /// # Safety
    /// The launch has clusters of this size, a block's x is at least that, and the block has
    /// [`scratch_bytes`] of shared memory.
    pub unsafe fn new(cluster: u32) -> Self {
        let cluster = if cluster::SUPPORTED { cluster } else { 1 };
        if cluster > 1 {
            if is_first_thread() {
                // SAFETY: the mbarriers are ours, and the first round waits for this barrier.
                (0..2).for_each(|round| unsafe { cluster::init_mbarrier(mbarrier(round)) });
            }
            cluster::arrive();
        }
        Self {
            cluster,
            round: Cell::new(0),
            is_ready: Cell::new(cluster == 1),
            is_hurried: false,
        }
    }

    /// The first reduction does this, unless the block has had time for it before.
    pub fn wait_for_cluster(&self) {
        if cluster::SUPPORTED && !self.is_ready.replace(true) {
            cluster::wait();
        }
    }

    /// Every thread of the cluster calls this.
    pub fn over_team<R: Combine>(&self, value: R) -> R {
        let threads = thread::block_dim_x();
        let value = over_lanes(value, threads);
        if threads <= WARP_SIZE && self.cluster == 1 {
            return value;
        }

        // Rounds alternate between two buffers, so that one barrier a round is enough: nobody can
        // be two rounds ahead of a thread that is still reading.
        let round = self.round.replace(self.round.get() + 1);
        let warps = threads.div_ceil(WARP_SIZE);
        let parts = warps * self.cluster;
        let team_bytes = parts * PACKET_BYTES;
        let buffer_bytes = thread::block_dim_y() * team_bytes;
        let buffer = mbarrier(0) + 2 * MBARRIER_BYTES + round % 2 * buffer_bytes;
        let slots = buffer + thread::thread_idx_y() * team_bytes;
        let part = cluster::rank() * warps + thread::thread_idx_x() / WARP_SIZE;
        let slot = slots + part * PACKET_BYTES;

        if cluster::SUPPORTED && self.cluster > 1 {
            self.exchange(round, slot, pack(value), buffer_bytes);
        } else {
            if thread::thread_idx_x().is_multiple_of(WARP_SIZE) {
                // SAFETY: the slot is this warp's, and the barrier fences it from its readers.
                unsafe { shared::store(slot, pack(value)) }
            }
            thread::sync_threads();
        }
        if self.is_hurried && parts <= 16 {
            return over_few_slots(slots, parts);
        }
        over_slots(
            slots,
            parts,
            thread::thread_idx_x() % WARP_SIZE,
            threads.min(WARP_SIZE),
        )
    }

    /// Puts this warp's packet in `slot` of every block, and waits for those of all other warps.
    /// Unlike a cluster barrier, this does not wait for the block's stores to device memory.
    fn exchange(&self, round: u32, slot: u32, packet: Packet, buffer_bytes: u32) {
        self.wait_for_cluster();
        // SAFETY: the mbarriers are set up. No block ends before it has received every packet.
        unsafe {
            if is_first_thread() {
                cluster::expect(mbarrier(round), buffer_bytes);
            }
            let lane = thread::thread_idx_x() % WARP_SIZE;
            if lane < self.cluster {
                cluster::send(lane, mbarrier(round), slot, packet);
            }
            cluster::receive(mbarrier(round), round / 2 % 2);
        }
    }
}

/// Each group of `width` lanes combines the `count` packets from `slots` on, for itself.
fn over_slots<R: Combine>(slots: u32, count: u32, lane: u32, width: u32) -> R {
    let read = |index| read_slot::<R>(slots, index);
    // To leave out the shuffles that a few packets do not need would take longer than they do.
    let mut value = if lane < count {
        read(lane)
    } else {
        R::IDENTITY
    };
    let mut index = lane + width;
    while index < count {
        value = value.combine(read(index));
        index += width;
    }
    over_lanes(value, width)
}

/// The same for up to 16 packets, in the same order. Loads overlap, where shuffles wait for each other.
fn over_few_slots<R: Combine>(slots: u32, count: u32) -> R {
    let (first, step) = if count > 4 {
        (thread::thread_idx_x() % 4, 4)
    } else {
        (0, 1)
    };
    let read = |place: u32| match first + place * step {
        index if index < count => read_slot(slots, index),
        _ => R::IDENTITY,
    };
    let value = read(0).combine(read(2)).combine(read(1).combine(read(3)));
    if count > 4 {
        value.over_lanes(4)
    } else {
        value
    }
}

fn read_slot<R: Combine>(slots: u32, index: u32) -> R {
    // SAFETY: the caller has waited for the writes.
    let packet = unsafe { shared::load(slots + index * PACKET_BYTES) };
    R::from_words(|word| f32::from_bits(packet[word]))
}

fn pack<R: Combine>(value: R) -> Packet {
    const { assert!(R::WORDS <= 4) }
    array::from_fn(|index| {
        if index < R::WORDS {
            value.word(index).to_bits()
        } else {
            0
        }
    })
}

fn mbarrier(round: u32) -> u32 {
    shared::base() + BLOCK_SCRATCH_BYTES + round % 2 * MBARRIER_BYTES
}

fn warp_in_block() -> u32 {
    thread_in_block() / WARP_SIZE
}

pub(crate) fn thread_in_block() -> u32 {
    thread::thread_idx_y() * thread::block_dim_x() + thread::thread_idx_x()
}

fn is_first_thread() -> bool {
    thread::thread_idx_x() == 0 && thread::thread_idx_y() == 0
}
