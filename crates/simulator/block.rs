//! A running block: its threads, their shuffles and barrier, and their asynchronous copies.

use crate::fault::Checked;
use crate::mbarrier::{Mbarrier, Origin, Progress, advance};
use crate::shared::{Accessor, SharedMemory};
use rowfuse_device::{WARP_SIZE, copy::MAX_PENDING_GROUPS};
use std::collections::VecDeque;

/// The new value of a word, from its old one.
pub type Change<'a> = &'a dyn Fn(u32) -> u32;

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
}

#[derive(Clone, Default)]
pub struct Warp {
    pub shuffles: u32,
    /// The block's time at the last shuffle.
    stage: u32,
    lanes_arrived: usize,
    /// Two sets, since a lane may offer its next value before another has taken the last.
    offers: [[u32; LANES]; 2],
}

#[derive(Default)]
pub struct Block {
    pub threads: Vec<Thread>,
    pub warps: Vec<Warp>,
    pub mbarriers: Vec<Mbarrier>,
    pub shared: SharedMemory,
    /// The time at the last barrier.
    pub epoch: u32,
    /// Moves on with each shuffle and barrier. It starts at 1, so that 0 can mean "never".
    time: u32,
    threads_arrived: usize,
    threads_exited: usize,
}

impl Block {
    /// Starts a new block in the memory of the last.
    pub fn reset(&mut self, threads: usize, shared_bytes: u32) {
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
        }
        Activity::AtBarrier { epoch }
    }

    /// Offers a value to the warp, and returns the number of this shuffle.
    pub fn offer(&mut self, thread: usize, value: u32) -> u32 {
        let lanes = LANES.min(self.threads.len() - thread / LANES * LANES);
        let warp = &mut self.warps[thread / LANES];
        let number = warp.shuffles;
        warp.offers[number as usize % 2][thread % LANES] = value;
        warp.lanes_arrived += 1;
        if warp.lanes_arrived == lanes {
            self.time += 1;
            (warp.lanes_arrived, warp.shuffles, warp.stage) = (0, number + 1, self.time);
        }
        number
    }

    /// What the lanes brought to a shuffle. Those that a partial warp lacks brought 0.
    pub fn offers(&self, thread: usize, number: u32) -> &[u32; LANES] {
        &self.warps[thread / LANES].offers[number as usize % 2]
    }

    pub fn update(&mut self, thread: usize, address: u32, change: Change) -> Checked<u32> {
        let by = self.accessor(thread);
        self.shared.update(by, address, change)
    }

    pub fn load(&mut self, thread: usize, address: u32, words: &mut [u32]) -> Checked {
        let by = self.accessor(thread);
        self.shared.load(by, address, words, &self.mbarriers)
    }

    pub fn store(&mut self, thread: usize, address: u32, words: &[u32]) -> Checked {
        let by = self.accessor(thread);
        self.shared.store(by, address, words, &self.mbarriers)
    }

    pub fn start_copy(&mut self, thread: usize, slot: u32, words: &[u32]) -> Checked {
        let by = self.accessor(thread);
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
        let by = self.accessor(thread);
        let thread = &mut self.threads[thread];
        let finished = (thread.groups_committed).saturating_sub(pending.min(MAX_PENDING_GROUPS));
        while let Some((_, slot, words)) =
            thread.copies.pop_front_if(|(group, ..)| *group < finished)
        {
            self.shared.finish_copy(by, slot, words);
        }
    }

    pub fn init_mbarrier(&mut self, thread: usize, address: u32) -> Checked {
        let by = self.accessor(thread);
        self.shared.reserve(by, address, &self.mbarriers)?;
        let origin = Origin {
            thread,
            epoch: self.epoch,
            arrivals: self.threads[thread].cluster_arrivals,
        };
        let mbarrier = Mbarrier::new(address, origin, self.threads.len());
        self.mbarriers.push(mbarrier);
        Ok(())
    }

    /// How far `thread` knows its own block to have come, from barriers and its warp's shuffles.
    pub fn progress_seen_by(&self, thread: usize) -> Progress {
        let mut progress = [self.epoch; _];
        progress[thread / LANES] = self.accessor(thread).stage;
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
            self.mbarriers
                .iter()
                .try_for_each(Mbarrier::check_drained)?;
        }
        Ok(())
    }

    pub fn has_exited(&self) -> bool {
        self.threads_exited == self.threads.len()
    }

    fn accessor(&self, thread: usize) -> Accessor {
        Accessor {
            thread: thread as u16,
            epoch: self.epoch,
            stage: self.warps[thread / LANES].stage.max(self.epoch),
        }
    }
}
