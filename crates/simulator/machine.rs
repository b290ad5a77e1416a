//! The GPU as the running thread sees it: each instruction is checked, and may suspend the thread.

use crate::block::{Activity, Block, Change, LANES};
use crate::cluster::{Cluster, ThreadId};
use crate::fault::{Checked, Violation, violation};
use crate::global::Memory;
use corosensei::Yielder;
use rowfuse_device::machine::{Machine, Position, Space};
use rowfuse_device::{Dim3, Grid, Packet};
use std::cell::{Cell, RefCell, RefMut};
use std::ptr::NonNull;

/// A thread hands control back with `Ok` to wait, and with `Err` for good.
pub type ThreadYielder = Yielder<(), Checked>;

pub struct Gpu {
    pub grid: Grid,
    pub memory: RefCell<Memory>,
    pub cluster: RefCell<Cluster>,
    pub running: Cell<ThreadId>,
    yielder: Cell<Option<NonNull<ThreadYielder>>>,
}

impl Gpu {
    pub fn new(grid: Grid, memory: Memory) -> Self {
        Self {
            grid,
            memory: memory.into(),
            cluster: RefCell::default(),
            running: Cell::default(),
            yielder: Cell::default(),
        }
    }

    /// The whole life of one thread, inside its coroutine.
    pub fn run_thread(&self, yielder: &ThreadYielder, body: &dyn Fn()) -> Checked {
        self.yielder.set(Some(yielder.into()));
        body();
        self.in_block(Block::exit)
    }

    #[inline]
    fn suspend(&self, outcome: Checked) {
        let yielder = self.yielder.take().expect("a thread is running");
        // SAFETY: a thread sets its own yielder when it starts and whenever it resumes, and that
        // lives as long as the thread.
        unsafe { yielder.as_ref() }.suspend(outcome);
        self.yielder.set(Some(yielder));
    }

    /// Every faulty instruction ends here, so this is the place for a breakpoint.
    #[cold]
    #[inline(never)]
    fn stop(&self, violation: Box<Violation>) -> ! {
        self.suspend(Err(violation));
        unreachable!("a thread is not resumed after a fault")
    }

    #[inline]
    fn or_stop<T>(&self, checked: Checked<T>) -> T {
        checked.unwrap_or_else(|violation| self.stop(violation))
    }

    #[inline]
    fn wait(&self, activity: Activity) {
        let is_over = self.in_cluster(|cluster, id| {
            cluster.thread_mut(id).activity = activity;
            cluster.can_run(id)
        });
        if !is_over {
            self.suspend(Ok(()));
        }
    }

    #[inline]
    fn in_cluster<T>(&self, act: impl FnOnce(&mut Cluster, ThreadId) -> T) -> T {
        act(&mut self.cluster.borrow_mut(), self.running.get())
    }

    #[inline]
    fn in_block<T>(&self, act: impl FnOnce(&mut Block, usize) -> T) -> T {
        self.in_cluster(|cluster, id| act(&mut cluster.blocks[id.rank], id.thread))
    }

    /// Device memory, for an access to `address`, if the thread may touch it yet.
    #[inline]
    fn global(&self, address: u64) -> Checked<RefMut<'_, Memory>> {
        let has_waited = || self.in_cluster(|cluster, id| cluster.thread(id).waited_for_producers);
        if self.grid.dependent && !has_waited() {
            violation!(
                EarlyAccess,
                "touches global address {address:#x} before `wait_for_producers`"
            );
        }
        Ok(self.memory.borrow_mut())
    }

    /// Offers a value to the warp, and looks at those of all its lanes.
    #[inline]
    fn exchange(&self, value: u32, pick: impl FnOnce(&[u32; LANES]) -> u32) -> u32 {
        let number = self.in_block(|block, thread| block.offer(thread, value));
        self.wait(Activity::AtShuffle { number });
        self.in_block(|block, thread| pick(block.offers(thread, number)))
    }

    fn own_mbarrier(&self, address: u32) -> usize {
        self.or_stop(self.in_cluster(|cluster, id| cluster.find_mbarrier(id, id.rank, address)))
    }
}

/// Counts along x first.
#[inline]
fn coordinates(index: u64, size: Dim3) -> Dim3 {
    let (width, height) = (u64::from(size.x), u64::from(size.y));
    // Every position is asked for often, and most need no division.
    let (rest, x) = if index < width {
        (0, index)
    } else {
        (index / width, index % width)
    };
    let (z, y) = if rest < height {
        (0, rest)
    } else {
        (rest / height, rest % height)
    };
    [x, y, z].map(|place| place as u32).into()
}

impl Machine for Gpu {
    fn position(&self) -> Position {
        let name = self.cluster.borrow().name(self.running.get());
        Position {
            thread: coordinates(name.thread as u64, self.grid.threads),
            threads: self.grid.threads,
            block: coordinates(name.block, self.grid.blocks),
            blocks: self.grid.blocks,
            lane: (name.thread % LANES) as u32,
            cluster_size: self.grid.cluster,
            shared_bytes: self.grid.shared_bytes,
        }
    }

    fn sync_threads(&self) {
        self.wait(self.in_block(|block, _| block.arrive_at_barrier()));
    }

    fn shuffle(&self, value: u32, lane: u32) -> u32 {
        self.exchange(value, |offers| offers[lane as usize])
    }

    fn ballot(&self, predicate: bool) -> u32 {
        let as_bits = |votes: &[u32; LANES]| votes.iter().rfold(0, |bits, vote| bits << 1 | vote);
        self.exchange(predicate.into(), as_bits)
    }

    fn wait_for_producers(&self) {
        self.in_cluster(|cluster, id| cluster.thread_mut(id).waited_for_producers = true);
    }

    fn load_global(&self, address: u64, bytes: &mut [u8]) {
        let memory = self.global(address);
        self.or_stop(memory.and_then(|mut memory| memory.load(address, bytes)));
    }

    fn store_global(&self, address: u64, bytes: &[u8]) {
        let memory = self.global(address);
        self.or_stop(memory.and_then(|mut memory| memory.store(address, bytes)));
    }

    fn update(&self, space: Space, address: u64, change: Change) -> u32 {
        self.or_stop(match space {
            Space::Global => (self.global(address)).and_then(|mut it| it.update(address, change)),
            Space::Shared => self.in_block(|it, thread| it.update(thread, address as u32, change)),
        })
    }

    fn load_shared(&self, address: u32, words: &mut [u32]) {
        self.or_stop(self.in_block(|block, thread| block.load(thread, address, words)));
    }

    fn store_shared(&self, address: u32, words: &[u32]) {
        self.or_stop(self.in_block(|block, thread| block.store(thread, address, words)));
    }

    fn start_copy(&self, slot: u32, words: usize, source: Option<u64>) {
        let packet = source.map_or(Ok([0; 4]), |source| {
            self.global(source)?.load_for_copy(source, 4 * words)
        });
        let words = &self.or_stop(packet)[..words];
        self.or_stop(self.in_block(|block, thread| block.start_copy(thread, slot, words)));
    }

    fn commit_copies(&self) {
        self.in_block(Block::commit_copies);
    }

    fn wait_for_copies(&self, pending: u32) {
        self.in_block(|block, thread| block.wait_for_copies(thread, pending));
    }

    fn cluster_arrive(&self) {
        self.or_stop(self.in_cluster(Cluster::arrive));
    }

    fn cluster_wait(&self) {
        self.wait(self.or_stop(self.in_cluster(Cluster::start_wait)));
    }

    fn init_mbarrier(&self, mbarrier: u32) {
        self.or_stop(self.in_block(|block, thread| block.init_mbarrier(thread, mbarrier)));
    }

    fn expect(&self, mbarrier: u32, bytes: u32) {
        let index = self.own_mbarrier(mbarrier);
        self.or_stop(self.in_block(|block, _| block.mbarriers[index].expect(bytes)));
    }

    fn send(&self, rank: u32, mbarrier: u32, slot: u32, packet: Packet) {
        let rank = rank as usize;
        self.or_stop(self.in_cluster(|cluster, id| cluster.send(id, rank, mbarrier, slot, packet)));
    }

    fn receive(&self, mbarrier: u32, parity: u32) {
        let index = self.own_mbarrier(mbarrier);
        self.wait(Activity::AtMbarrier { index, parity });
        self.in_block(|block, thread| block.mbarriers[index].receive(thread));
    }
}
