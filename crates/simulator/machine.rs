//! The GPU as the running thread sees it: each instruction is checked, and may suspend the thread.

use crate::block::{Activity, Block, Change, LANES};
use crate::cluster::{Cluster, ThreadId};
use crate::fault::{Access, Checked, Fault, Line, Violation, violation};
use crate::global::Memory;
use crate::touches::{Kind, Touches};
use corosensei::Yielder;
use rowfuse_device::machine::{Machine, Offer, Pipelines, Position, Space};
use rowfuse_device::{Dim3, Grid, Packet, tma::Mapped};
use std::cell::{Cell, RefCell, RefMut};
use std::ptr::NonNull;

/// A thread hands control back with `Ok` to wait, and with `Err` for good.
pub type ThreadYielder = Yielder<(), Checked>;

pub struct Gpu {
    pub grid: Grid,
    pub maps: Vec<Mapped>,
    pub memory: RefCell<Memory>,
    pub cluster: RefCell<Cluster>,
    /// The first faulty read of shared memory. Its cluster runs on, to show if a barrier was missed.
    pub bad_read: RefCell<Option<Fault>>,
    touches: RefCell<Touches>,
    pub running: Cell<ThreadId>,
    yielder: Cell<Option<NonNull<ThreadYielder>>>,
}

impl Gpu {
    pub fn new(grid: Grid, maps: Vec<Mapped>, memory: Memory) -> Self {
        Self {
            grid,
            maps,
            memory: memory.into(),
            cluster: RefCell::default(),
            bad_read: RefCell::default(),
            touches: RefCell::default(),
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
    pub fn or_stop<T>(&self, checked: Checked<T>) -> T {
        checked.unwrap_or_else(|violation| self.stop(violation))
    }

    #[inline]
    pub fn wait(&self, activity: Activity) {
        let is_over = self.in_cluster(|cluster, id| {
            cluster.thread_mut(id).activity = activity;
            cluster.can_run(id)
        });
        if !is_over {
            self.suspend(Ok(()));
        }
    }

    #[inline]
    pub fn in_cluster<T>(&self, act: impl FnOnce(&mut Cluster, ThreadId) -> T) -> T {
        act(&mut self.cluster.borrow_mut(), self.running.get())
    }

    #[inline]
    pub fn in_block<T>(&self, act: impl FnOnce(&mut Block, usize) -> T) -> T {
        self.in_cluster(|cluster, id| act(&mut cluster.blocks[id.rank], id.thread))
    }

    /// Device memory, for an access to `address`, if the thread may touch it yet.
    #[inline]
    pub fn global(&self, address: u64) -> Checked<RefMut<'_, Memory>> {
        let has_waited = || self.in_cluster(|cluster, id| cluster.thread(id).waited_for_producers);
        if self.grid.dependent && !has_waited() {
            violation!(
                EarlyAccess,
                "touches global address {address:#x} before `wait_for_producers`"
            );
        }
        Ok(self.memory.borrow_mut())
    }

    /// Pins a violation on the thread that ran last.
    pub fn blame(&self, violation: Violation) -> Fault {
        self.in_cluster(|cluster, id| {
            violation
                .at(cluster.thread(id).line)
                .by(Some(cluster.name(id)))
        })
    }

    #[inline]
    fn note_read(&self, checked: Checked) {
        let Err(violation) = checked else { return };
        match self.blame(Violation::clone(&violation)) {
            fault @ (Fault::Race(_) | Fault::Uninitialised(_)) => {
                self.bad_read.borrow_mut().get_or_insert(fault);
            }
            _ => self.stop(violation),
        }
    }

    /// Looks for a race with an access to global memory that has passed its other checks. Its kind
    /// may depend on whether a slice has made it.
    #[inline]
    fn touch(&self, access: Access, kind: impl FnOnce(bool) -> Option<Kind>) {
        self.or_stop(self.in_cluster(|cluster, id| {
            let Some(kind) = kind(cluster.thread(id).line.is_some()) else {
                return Ok(());
            };
            let by = cluster.blocks[id.rank].accessor(id.thread);
            self.touches
                .borrow_mut()
                .add(cluster.name(id).block, by, access, kind)
        }));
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
    let (x, y, z) = (x as u32, y as u32, z as u32);
    Dim3 { x, y, z }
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

    fn called_from(&self, line: Line) {
        self.in_cluster(|cluster, id| cluster.thread_mut(id).line = line);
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

    fn gather(&self, words: Offer, look: &mut dyn FnMut(&[Offer; LANES])) {
        let number = self.in_block(|block, thread| block.offer_words(thread, words));
        self.wait(Activity::AtShuffle { number });
        self.in_block(|block, thread| look(block.offered_words(thread, number)));
    }

    fn sync_warp(&self) {
        let number = self.in_block(Block::arrive_at_warp_barrier);
        self.wait(Activity::AtShuffle { number });
    }

    fn pipelines(&self) -> &dyn Pipelines {
        self
    }

    fn wait_for_producers(&self) {
        self.in_cluster(|cluster, id| cluster.thread_mut(id).waited_for_producers = true);
    }

    fn load_global(&self, address: u64, bytes: &mut [u8]) {
        let memory = self.global(address);
        self.or_stop(memory.and_then(|mut memory| memory.load(address, bytes)));
        self.touch(Access::global("reads", address, bytes.len()), |by_slice| {
            by_slice.then_some(Kind::Read)
        });
    }

    fn store_global(&self, address: u64, bytes: &[u8]) {
        let memory = self.global(address);
        self.or_stop(memory.and_then(|mut memory| memory.store(address, bytes)));
        let value = || {
            bytes
                .iter()
                .fold(0, |value, &byte| value << 8 | u128::from(byte))
        };
        let is_checked = self.memory.borrow().is_checked();
        self.touch(
            Access::global("writes", address, bytes.len()),
            |by_slice| match by_slice {
                true => Some(Kind::Write),
                false => is_checked.then(|| Kind::WriteOf(value())),
            },
        );
    }

    fn update(&self, space: Space, address: u64, bytes: usize, change: Change) -> u64 {
        if let Space::Shared = space {
            return self.or_stop(
                self.in_block(|it, thread| it.update(thread, address as u32, bytes, change)),
            );
        }
        let old = self
            .or_stop((self.global(address)).and_then(|mut it| it.update(address, bytes, change)));
        self.touch(Access::global("updates", address, bytes), |_| {
            Some(Kind::Update)
        });
        old
    }

    fn load_shared(&self, address: u32, words: &mut [u32]) {
        self.note_read(self.in_block(|block, thread| block.load(thread, address, words)));
    }

    fn load_shared_bytes(&self, address: u32, bytes: &mut [u8]) {
        self.note_read(self.in_block(|block, thread| block.load_bytes(thread, address, bytes)));
    }

    fn store_shared_bytes(&self, address: u32, bytes: &[u8]) {
        self.or_stop(self.in_block(|block, thread| block.store_bytes(thread, address, bytes)));
    }

    fn shared_array(&self, name: u64, bytes: u32) -> u32 {
        self.in_block(|block, _| block.shared.array(name, bytes))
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
