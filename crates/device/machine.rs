//! What a simulator provides, and how kernels find it.

use crate::{Dim3, Packet};
use core::{cell::Cell, panic::Location, ptr::NonNull};

/// Where the running thread is in its launch.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Position {
    pub thread: Dim3,
    pub threads: Dim3,
    pub block: Dim3,
    pub blocks: Dim3,
    pub lane: u32,
    /// Blocks in a cluster: 1 in a launch without clusters.
    pub cluster_size: u32,
    pub shared_bytes: u32,
}

/// Which memory an address is in.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Space {
    Global,
    Shared,
}

/// A GPU as one thread sees it. Each method stands for an instruction that this crate wraps, and may
/// suspend the thread or end it with a fault.
#[allow(missing_docs)]
pub trait Machine {
    fn position(&self) -> Position;
    /// The kernel's line whose call of a safe function the next instructions serve.
    fn called_from(&self, line: Option<&'static Location<'static>>);

    fn sync_threads(&self);
    /// Offers `value` to the warp, and returns that of `lane`.
    fn shuffle(&self, value: u32, lane: u32) -> u32;
    fn ballot(&self, predicate: bool) -> u32;
    /// Offers `words` to the warp, and shows `look` those of every lane.
    fn gather(&self, words: Offer, look: &mut dyn FnMut(&[Offer; 32]));
    fn sync_warp(&self);
    fn wait_for_producers(&self);

    /// The access is as wide as `bytes`, and must be aligned to that.
    fn load_global(&self, address: u64, bytes: &mut [u8]);
    fn store_global(&self, address: u64, bytes: &[u8]);
    /// Changes 4 or 8 bytes atomically, and returns what they were.
    fn update(&self, space: Space, address: u64, bytes: usize, change: &dyn Fn(u64) -> u64) -> u64;

    /// Shared memory starts at address 0. The access is as wide as `words`, and aligned to that.
    fn load_shared(&self, address: u32, words: &mut [u32]);
    fn store_shared(&self, address: u32, words: &[u32]);
    /// The same for one byte or two.
    fn load_shared_bytes(&self, address: u32, bytes: &mut [u8]);
    fn store_shared_bytes(&self, address: u32, bytes: &[u8]);
    /// The address of the block's array that has this name and size.
    fn shared_array(&self, name: u64, bytes: u32) -> u32;

    /// Fills up to four `words`, with zeros if there is no source.
    fn start_copy(&self, slot: u32, words: usize, source: Option<u64>);
    fn commit_copies(&self);
    fn wait_for_copies(&self, pending: u32);

    fn cluster_arrive(&self);
    fn cluster_wait(&self);
    fn init_mbarrier(&self, mbarrier: u32);
    fn expect(&self, mbarrier: u32, bytes: u32);
    fn send(&self, rank: u32, mbarrier: u32, slot: u32, packet: Packet);
    fn receive(&self, mbarrier: u32, parity: u32);

    fn pipelines(&self) -> &dyn Pipelines;
}

/// What a lane brings to an instruction of its whole warp.
pub type Offer = [u32; 6];

/// The instructions with which warps work at different things at once.
#[allow(missing_docs)]
pub trait Pipelines {
    fn named_barrier(&self, name: u32, threads: u32, waits: bool);

    fn init(&self, mbarrier: u32, count: u32);
    fn arrive(&self, mbarrier: u32, rank: u32, expected_bytes: u32);
    fn wait(&self, mbarrier: u32, parity: u32);

    fn load_box(&self, map: u32, place: [u32; 3], tile: u32, mbarrier: u32, ranks: u16);
    fn load_bytes(&self, source: u64, bytes: u32, to: u32, mbarrier: u32);
    fn store_box(&self, map: u32, place: [u32; 3], tile: u32);
    fn wait_for_stores(&self, pending: u32);
    fn fence(&self);

    /// Each factor is a descriptor, and whether it is transposed. `value` reads one of its elements.
    fn multiply_add(&self, value: &dyn Fn(u16) -> f32, factors: [(u64, bool); 2], sums: &mut [f32]);
    fn commit_products(&self);
    fn wait_for_products(&self, pending: u32);
}

/// While it lives, the machine knows which line has called.
pub(crate) struct Caller;

impl Caller {
    #[track_caller]
    pub fn enter() -> Self {
        machine().called_from(Some(Location::caller()));
        Self
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        // The threads of a launch that has failed are unwound after it.
        if !std::thread::panicking() {
            machine().called_from(None);
        }
    }
}

std::thread_local! {
    static CURRENT: Cell<Option<NonNull<dyn Machine>>> = const { Cell::new(None) };
}

/// Makes `machine` the GPU of every kernel that this host thread runs inside `launch`.
pub fn with_machine<R>(machine: &(dyn Machine + 'static), launch: impl FnOnce() -> R) -> R {
    struct Restore(Option<NonNull<dyn Machine>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.set(self.0);
        }
    }
    let _restore = Restore(CURRENT.replace(Some(machine.into())));
    launch()
}

pub(crate) fn machine() -> &'static dyn Machine {
    let current = CURRENT.get().expect("kernels run inside `with_machine`");
    // SAFETY: `with_machine` borrows the machine for as long as it is current, and no caller keeps
    // this reference beyond one method call.
    unsafe { current.as_ref() }
}
