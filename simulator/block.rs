//! A running block: its threads, their shuffles and barrier, and their background copies.

use crate::fault::Checked;
use crate::mailbox::{Mailbox, Origin, Progress, advance};
use crate::shared::{Accessor, SharedMemory};
use gpu_kernels::device::{MAX_PENDING_GROUPS, WARP_SIZE};
use std::collections::VecDeque;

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
    AtMailbox {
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
    offers: [[f32; LANES]; 2],
}

#[derive(Default)]
pub struct Block {
    pub threads: Vec<Thread>,
    pub warps: Vec<Warp>,
    pub mailboxes: Vec<Mailbox>,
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
        self.warps.resize(threads / LANES, Warp::default());
        self.mailboxes.clear();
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
            self.mailboxes.iter_mut().for_each(Mailbox::pass_barrier);
        }
        Activity::AtBarrier { epoch }
    }

    /// Offers a value to the warp, and returns the number of this shuffle.
    pub fn offer(&mut self, thread: usize, value: f32) -> u32 {
        let warp = &mut self.warps[thread / LANES];
        let number = warp.shuffles;
        warp.offers[number as usize % 2][thread % LANES] = value;
        warp.lanes_arrived += 1;
        if warp.lanes_arrived == LANES {
            self.time += 1;
            (warp.lanes_arrived, warp.shuffles, warp.stage) = (0, number + 1, self.time);
        }
        number
    }

    pub fn take_offer(&self, thread: usize, number: u32, lane_mask: u32) -> f32 {
        let lane = (thread ^ lane_mask as usize) % LANES;
        self.warps[thread / LANES].offers[number as usize % 2][lane]
    }

    pub fn load(&mut self, thread: usize, address: u32, words: &mut [u32]) -> Checked {
        let by = self.accessor(thread);
        self.shared.load(by, address, words, &self.mailboxes)
    }

    pub fn store(&mut self, thread: usize, address: u32, words: &[u32]) -> Checked {
        let by = self.accessor(thread);
        self.shared.store(by, address, words, &self.mailboxes)
    }

    pub fn start_copy(&mut self, thread: usize, slot: u32, words: &[u32]) -> Checked {
        let by = self.accessor(thread);
        self.shared.start_copy(by, slot, words, &self.mailboxes)?;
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

    pub fn init_mailbox(&mut self, thread: usize, address: u32) -> Checked {
        let by = self.accessor(thread);
        self.shared.reserve(by, address, &self.mailboxes)?;
        let origin = Origin {
            thread,
            epoch: self.epoch,
            arrivals: self.threads[thread].cluster_arrivals,
        };
        let mailbox = Mailbox::new(address, origin, self.threads.len());
        self.mailboxes.push(mailbox);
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
        for mailbox in &self.mailboxes {
            if let Some(proof) = mailbox.proof_for(thread, rank) {
                advance(&mut progress, proof);
            }
        }
        progress
    }

    pub fn exit(&mut self, thread: usize) -> Checked {
        self.threads[thread].activity = Activity::Exited;
        self.threads_exited += 1;
        if self.has_exited() {
            self.mailboxes.iter().try_for_each(Mailbox::check_drained)?;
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
