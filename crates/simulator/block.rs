//! A running block: its threads, their shuffles and barrier, and their asynchronous copies.

use crate::clock::{Clock, Event};
use crate::counting::{Counting, Named};
use crate::fault::{Checked, Line, violation};
use crate::mbarrier::{Mbarrier, Origin, Progress, advance};
use crate::pipelines::Words;
use crate::shared::{Accessor, SharedMemory};
use rowfuse_device::{WARP_SIZE, copy::MAX_PENDING_GROUPS, machine::Offer};
use std::collections::VecDeque;

/// The new value of 4 or 8 bytes, from its old one.
pub type Change<'a> = &'a dyn Fn(u64) -> u64;

pub const LANES: usize = WARP_SIZE as usize;

/// What a thread is doing. One that waits names the count or the time that must move on.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Activity {
    #[default]
    Running,
    AtShuffle {
        number: u32,
    },
    AtBarrier {
        epoch: u32,
    },
    AtClusterBarrier {
        number: u32,
    },
    AtMbarrier {
        index: usize,
        parity: u32,
    },
    AtCounting {
        index: usize,
        parity: u32,
    },
    AtNamedBarrier {
        name: usize,
        passes: u32,
    },
    Exited,
}

#[derive(Default)]
pub struct Thread {
    pub activity: Activity,
    pub waited_for_producers: bool,
    pub cluster_arrivals: u32,
    pub cluster_waits: u32,
    /// The group and the slot of each copy in flight, the oldest first.
    copies: VecDeque<(u32, u32, usize)>,
    groups_committed: u32,
    /// The lines of each TMA store in flight, the oldest first.
    pub box_stores: VecDeque<Vec<u32>>,
    pub fences: u32,
    /// The kernel's line that it is at, while it is in a safe function that tells.
    pub line: Line,
}

#[derive(Clone, Default)]
pub struct Warp {
    pub shuffles: u32,
    /// The block's time at the last shuffle.
    stage: u32,
    lanes_arrived: usize,
    /// Two sets, since a lane may offer its next value before another has taken the last.
    offers: [[u32; LANES]; 2],
    /// The same for the tensor cores' instructions. Most warps never need it.
    wide_offers: Vec<[Offer; LANES]>,
    /// Its time among the [clocks](crate::clock), less 1.
    signals: u32,
    pub clock: Clock,
    /// The lines that each group of `wgmma` in flight reads, and those of the group to come.
    pub products: VecDeque<Vec<u32>>,
    pub open_product: Vec<u32>,
    /// The rows of the last one's factors.
    pub factors: [Vec<[f32; 16]>; 2],
}

#[derive(Default)]
pub struct Block {
    pub rank: usize,
    pub threads: Vec<Thread>,
    pub warps: Vec<Warp>,
    pub mbarriers: Vec<Mbarrier>,
    pub counting: Vec<Counting>,
    pub named: [Named; 16],
    pub shared: SharedMemory,
    /// The time at the last barrier.
    pub epoch: u32,
    /// Moves on with each shuffle and barrier. It starts at 1, so that 0 can mean "never".
    time: u32,
    threads_arrived: usize,
    threads_exited: usize,
}

/// No method, so that it borrows only the fields that it reads.
macro_rules! accessor {
    ($block:ident, $thread:expr) => {{
        let warp = &$block.warps[$thread / LANES];
        Accessor {
            rank: $block.rank,
            thread: $thread as u16,
            epoch: $block.epoch,
            stage: warp.stage.max($block.epoch),
            time: warp.signals + 1,
            fences: $block.threads[$thread].fences,
            known: &warp.clock,
        }
    }};
}

impl Block {
    /// Starts a new block in the memory of the last.
    pub fn reset(&mut self, rank: usize, threads: usize, shared_bytes: u32) {
        self.rank = rank;
        self.counting.clear();
        self.named = Default::default();
        self.threads.resize_with(threads, Thread::default);
        for thread in &mut self.threads {
            let mut copies = std::mem::take(thread).copies;
            copies.clear();
            thread.copies = copies;
        }
        self.warps.clear();
        self.warps.resize(threads.div_ceil(LANES), Warp::default());
        self.mbarriers.clear();
        self.shared.reset(shared_bytes);
        (self.epoch, self.time) = (1, 1);
        (self.threads_arrived, self.threads_exited) = (0, 0);
    }

    pub fn arrive_at_barrier(&mut self) -> Activity {
        let epoch = self.epoch;
        self.threads_arrived += 1;
        if self.threads_arrived == self.threads.len() {
            self.threads_arrived = 0;
            self.time += 1;
            self.epoch = self.time;
            self.mbarriers.iter_mut().for_each(Mbarrier::pass_barrier);
            if self.shared.has_lines() {
                let mut known = Clock::default();
                for thread in (0..self.threads.len()).step_by(LANES) {
                    known.join(&self.signal(thread));
                }
                self.warps
                    .iter_mut()
                    .for_each(|warp| warp.clock.clone_from(&known));
            }
        }
        Activity::AtBarrier { epoch }
    }

    /// Offers a value to the warp, and returns the number of this shuffle.
    pub fn offer(&mut self, thread: usize, value: u32) -> u32 {
        let is_last = self.is_last_of_warp(thread);
        let warp = &mut self.warps[thread / LANES];
        let number = warp.shuffles;
        warp.offers[number as usize % 2][thread % LANES] = value;
        warp.lanes_arrived += 1;
        if is_last {
            self.time += 1;
            (warp.lanes_arrived, warp.shuffles, warp.stage) = (0, number + 1, self.time);
        }
        number
    }

    /// Whether every other lane of its warp is waiting for `thread`.
    #[inline]
    pub fn is_last_of_warp(&self, thread: usize) -> bool {
        let lanes = LANES.min(self.threads.len() - thread / LANES * LANES);
        self.warps[thread / LANES].lanes_arrived + 1 == lanes
    }

    pub fn offer_words(&mut self, thread: usize, words: Offer) -> u32 {
        let warp = &mut self.warps[thread / LANES];
        warp.wide_offers.resize(2, [Offer::default(); LANES]);
        warp.wide_offers[warp.shuffles as usize % 2][thread % LANES] = words;
        self.offer(thread, 0)
    }

    pub fn offered_words(&self, thread: usize, number: u32) -> &[Offer; LANES] {
        &self.warps[thread / LANES].wide_offers[number as usize % 2]
    }

    /// Unlike a shuffle, it orders the lanes' accesses.
    pub fn arrive_at_warp_barrier(&mut self, thread: usize) -> u32 {
        if self.is_last_of_warp(thread) {
            self.warps[thread / LANES].clock = self.signal(thread);
        }
        self.offer(thread, 0)
    }

    /// All that the warp of `thread` knows and has done. Its time then moves on.
    pub fn signal(&mut self, thread: usize) -> Clock {
        let (index, warp) = (thread / LANES, &mut self.warps[thread / LANES]);
        warp.signals += 1;
        let mut known = warp.clock.clone();
        known.learn(Event::of_warp(self.rank, index, warp.signals));
        known
    }

    /// What the lanes brought to a shuffle. Those that a partial warp lacks brought 0.
    pub fn offers(&self, thread: usize, number: u32) -> &[u32; LANES] {
        &self.warps[thread / LANES].offers[number as usize % 2]
    }

    pub fn update(
        &mut self,
        thread: usize,
        address: u32,
        bytes: usize,
        change: Change,
    ) -> Checked<u64> {
        let by = accessor!(self, thread);
        self.shared.update(by, address, bytes, change)
    }

    pub fn accessor(&self, thread: usize) -> Accessor<'_> {
        accessor!(self, thread)
    }

    pub fn load_bytes(&mut self, thread: usize, address: u32, bytes: &mut [u8]) -> Checked {
        self.shared
            .load_bytes(accessor!(self, thread), address, bytes, &self.mbarriers)
    }

    pub fn store_bytes(&mut self, thread: usize, address: u32, bytes: &[u8]) -> Checked {
        self.shared
            .store_bytes(accessor!(self, thread), address, bytes, &self.mbarriers)
    }

    pub fn load(&mut self, thread: usize, address: u32, words: &mut [u32]) -> Checked {
        let by = accessor!(self, thread);
        self.shared.load(by, address, words, &self.mbarriers)
    }

    pub fn store(&mut self, thread: usize, address: u32, words: &[u32]) -> Checked {
        let by = accessor!(self, thread);
        self.shared.store(by, address, words, &self.mbarriers)
    }

    pub fn start_copy(&mut self, thread: usize, slot: u32, words: &[u32]) -> Checked {
        let by = accessor!(self, thread);
        self.shared.start_copy(by, slot, words, &self.mbarriers)?;
        let thread = &mut self.threads[thread];
        thread
            .copies
            .push_back((thread.groups_committed, slot, words.len()));
        Ok(())
    }

    pub fn commit_copies(&mut self, thread: usize) {
        self.threads[thread].groups_committed += 1;
    }

    pub fn wait_for_copies(&mut self, thread: usize, pending: u32) {
        let by = accessor!(self, thread);
        let thread = &mut self.threads[thread];
        let finished = (thread.groups_committed).saturating_sub(pending.min(MAX_PENDING_GROUPS));
        while let Some((_, slot, words)) =
            thread.copies.pop_front_if(|(group, ..)| *group < finished)
        {
            self.shared.finish_copy(by, slot, words);
        }
    }

    pub fn init_mbarrier(&mut self, thread: usize, address: u32) -> Checked {
        let origin = self.reserve_mbarrier(thread, address)?;
        let mbarrier = Mbarrier::new(address, origin, self.threads.len());
        self.mbarriers.push(mbarrier);
        Ok(())
    }

    pub fn reserve_mbarrier(&mut self, thread: usize, address: u32) -> Checked<Origin> {
        (self.shared).reserve(accessor!(self, thread), address, &self.mbarriers)?;
        Ok(Origin {
            thread,
            epoch: self.epoch,
            arrivals: self.threads[thread].cluster_arrivals,
        })
    }

    /// A line from TMA. `thread` has started that, if it is of this block.
    pub fn fill_line(
        &mut self,
        thread: Option<usize>,
        known: &Clock,
        words: &[(usize, u32)],
        end: Event,
    ) -> Checked {
        let by = Accessor {
            thread: thread.map_or(u16::MAX, |thread| thread as u16),
            known,
            ..accessor!(self, thread.unwrap_or(0))
        };
        self.shared.fill_line(by, words, end)
    }

    pub fn start_reading_line(&mut self, thread: usize, address: u32) -> Checked<Words> {
        let fences = |thread: u16| self.threads[usize::from(thread)].fences;
        self.shared
            .start_reading_line(accessor!(self, thread), address, &fences)
    }

    pub fn end_reading_lines(&mut self, thread: usize, addresses: Vec<u32>) {
        for address in addresses {
            self.shared
                .end_reading_line(accessor!(self, thread), address);
        }
    }

    /// How far `thread` knows its own block to have come, from barriers and its warp's shuffles.
    pub fn progress_seen_by(&self, thread: usize) -> Progress {
        let mut progress = [self.epoch; _];
        progress[thread / LANES] = accessor!(self, thread).stage;
        progress
    }

    /// How far `thread` knows the block `rank` to have come, from the packets it has received.
    pub fn progress_reported_to(&self, thread: usize, rank: usize) -> Progress {
        let mut progress = Progress::default();
        for mbarrier in &self.mbarriers {
            if let Some(proof) = mbarrier.proof_for(thread, rank) {
                advance(&mut progress, proof);
            }
        }
        progress
    }

    pub fn exit(&mut self, thread: usize) -> Checked {
        self.threads[thread].activity = Activity::Exited;
        self.threads_exited += 1;
        if self.has_exited() {
            if self.shared.is_being_read() {
                violation!(
                    CopyInFlight,
                    "is the last of its block to exit, with a TMA store or a `wgmma` not waited for"
                );
            }
            self.mbarriers
                .iter()
                .try_for_each(Mbarrier::check_drained)?;
        }
        Ok(())
    }

    pub fn has_exited(&self) -> bool {
        self.threads_exited == self.threads.len()
    }
}
