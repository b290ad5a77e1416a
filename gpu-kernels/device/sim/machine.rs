//! What a simulator provides, and how kernels find it.

use crate::device::Packet;
use core::{cell::Cell, ptr::NonNull};

/// Where the running thread is in its launch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub thread: [u32; 2],
    pub block_dim: [u32; 2],
    pub block: u32,
    pub blocks: u32,
    /// Blocks in a cluster: 1 in a launch without clusters.
    pub cluster_size: u32,
}

/// A GPU as one thread sees it. Each method stands for the function of the same name in the `ptx`
/// back end, and may suspend the thread or end it with a fault.
pub trait Machine {
    fn position(&self) -> Position;

    fn sync_threads(&self);
    fn shuffle_xor(&self, value: f32, lane_mask: u32) -> f32;
    fn wait_for_producers(&self);

    /// The access is as wide as `bytes`, and must be aligned to that.
    fn load_global(&self, address: u64, bytes: &mut [u8]);
    fn store_global(&self, address: u64, bytes: &[u8]);
    fn atomic_max(&self, address: u64, value: i32);

    /// Shared memory starts at address 0. The access is as wide as `words`, and aligned to that.
    fn load_shared(&self, address: u32, words: &mut [u32]);
    fn store_shared(&self, address: u32, words: &[u32]);

    /// Fills up to four `words`, with zeros if there is no source.
    fn start_copy(&self, slot: u32, words: usize, source: Option<u64>);
    fn commit_copies(&self);
    fn wait_for_copies(&self, pending: u32);

    fn cluster_arrive(&self);
    fn cluster_wait(&self);
    fn init_mailbox(&self, mailbox: u32);
    fn expect(&self, mailbox: u32, bytes: u32);
    fn send(&self, rank: u32, mailbox: u32, slot: u32, packet: Packet);
    fn receive(&self, mailbox: u32, parity: u32);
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

pub(super) fn machine() -> &'static dyn Machine {
    let current = CURRENT.get().expect("kernels run inside `with_machine`");
    // SAFETY: `with_machine` borrows the machine for as long as it is current, and no caller keeps
    // this reference beyond one method call.
    unsafe { current.as_ref() }
}
