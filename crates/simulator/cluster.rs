//! The blocks that run together: their barrier, the packets between them, and who waits for whom.

use crate::Fault;
use crate::block::{Activity, Block, LANES, Thread};
use crate::fault::{Checked, ThreadName, Violation, violation};
use crate::mbarrier::{Origin, Phase, advance};
use rowfuse_device::{Grid, Packet};

/// The largest cluster that every GPU with clusters can run.
pub const MAX_BLOCKS: usize = 8;

/// A thread of the running cluster.
#[derive(Clone, Copy, Default)]
pub struct ThreadId {
    pub rank: usize,
    pub thread: usize,
}

#[derive(Default)]
pub struct Cluster {
    pub blocks: Vec<Block>,
    first_block: u64,
    threads_per_block: usize,
    threads_arrived: usize,
    barriers_passed: u32,
}

impl Cluster {
    /// Starts cluster `index` of the grid.
    pub fn reset(&mut self, grid: &Grid, index: u64) {
        self.first_block = index * u64::from(grid.cluster);
        self.threads_per_block = grid.threads.count() as usize;
        (self.threads_arrived, self.barriers_passed) = (0, 0);
        self.blocks
            .resize_with(grid.cluster as usize, Block::default);
        for (rank, block) in self.blocks.iter_mut().enumerate() {
            block.reset(rank, self.threads_per_block, grid.shared_bytes);
        }
    }

    pub fn name(&self, id: ThreadId) -> ThreadName {
        ThreadName {
            block: self.first_block + id.rank as u64,
            thread: id.thread,
        }
    }

    pub fn thread(&self, id: ThreadId) -> &Thread {
        &self.blocks[id.rank].threads[id.thread]
    }

    pub fn thread_mut(&mut self, id: ThreadId) -> &mut Thread {
        &mut self.blocks[id.rank].threads[id.thread]
    }

    #[inline]
    pub fn can_run(&self, id: ThreadId) -> bool {
        let block = &self.blocks[id.rank];
        match block.threads[id.thread].activity {
            Activity::Running => true,
            Activity::AtShuffle { number } => block.warps[id.thread / LANES].shuffles != number,
            Activity::AtBarrier { epoch } => block.epoch != epoch,
            Activity::AtClusterBarrier { number } => self.barriers_passed != number,
            Activity::AtMbarrier { index, parity } => block.mbarriers[index].has_ended(parity),
            Activity::AtCounting { index, parity } => block.counting[index].has_ended(parity),
            Activity::AtNamedBarrier { name, passes } => block.named[name].passes != passes,
            Activity::Exited => false,
        }
    }

    pub fn arrive(&mut self, id: ThreadId) -> Checked {
        let thread = self.thread_mut(id);
        if thread.cluster_arrivals != thread.cluster_waits {
            violation!(Deadlock, "arrives twice at the cluster's barrier");
        }
        thread.cluster_arrivals += 1;
        self.threads_arrived += 1;
        if self.threads_arrived == self.blocks.len() * self.threads_per_block {
            self.threads_arrived = 0;
            self.barriers_passed += 1;
        }
        Ok(())
    }

    pub fn start_wait(&mut self, id: ThreadId) -> Checked<Activity> {
        let thread = self.thread_mut(id);
        let number = thread.cluster_waits;
        if thread.cluster_arrivals == number {
            violation!(Deadlock, "waits at the cluster's barrier without arriving");
        }
        thread.cluster_waits += 1;
        Ok(Activity::AtClusterBarrier { number })
    }

    /// Whether `user` can be sure that an mbarrier of the block `rank` has been made.
    pub fn is_published(&self, origin: Origin, rank: usize, user: ThreadId) -> bool {
        let seen_in_block = origin.thread == user.thread || origin.epoch != self.blocks[rank].epoch;
        self.thread(user).cluster_waits > origin.arrivals || rank == user.rank && seen_in_block
    }

    /// The index of the mbarrier at `address` in the block `rank`, if `user` can be sure it exists.
    pub fn find_mbarrier(&self, user: ThreadId, rank: usize, address: u32) -> Checked<usize> {
        let block = &self.blocks[rank];
        let found = block.mbarriers.iter().position(|mbarrier| {
            mbarrier.address == address && self.is_published(mbarrier.origin, rank, user)
        });
        let Some(index) = found else {
            violation!(
                Mbarrier,
                "uses shared address {address:#x} of rank {rank} as an mbarrier, \
                 before `init_mbarrier`, `arrive` and `wait` have made it one"
            );
        };
        Ok(index)
    }

    pub fn send(
        &mut self,
        from: ThreadId,
        rank: usize,
        mbarrier: u32,
        slot: u32,
        packet: Packet,
    ) -> Checked {
        let size = self.blocks.len();
        if rank >= size {
            violation!(OutOfBounds, "sends to rank {rank} in a cluster of {size}");
        }
        if self.blocks[rank].has_exited() {
            violation!(
                Mbarrier,
                "sends to shared address {slot:#x} of rank {rank}, which has exited"
            );
        }
        let mbarrier = self.find_mbarrier(from, rank, mbarrier)?;

        let sender = &self.blocks[from.rank];
        let progress = sender.progress_seen_by(from.thread);
        let mut known = sender.progress_reported_to(from.thread, rank);
        if rank == from.rank {
            advance(&mut known, &progress);
        }

        let target = &mut self.blocks[rank];
        let number = target.mbarriers[mbarrier].phases_ended();
        let phase = Phase { mbarrier, number };
        (target.shared)
            .deliver(slot, packet, phase, &known, &target.mbarriers)
            .and_then(|()| target.mbarriers[mbarrier].count_packet(from.rank, &progress))
            .map_err(|mut violation| {
                violation.deed += &format!(", in rank {rank}");
                violation
            })
    }

    /// When no thread can run: the deadlock, unless all have exited. It tells of the wait among the
    /// fewest threads, which the others tend to follow from.
    pub fn deadlock(&self) -> Option<Fault> {
        if self.blocks.iter().all(Block::has_exited) {
            return None;
        }
        let waiter = self
            .ids()
            .min_by_key(|&id| match self.thread(id).activity {
                Activity::AtShuffle { .. } => 0,
                Activity::AtBarrier { .. } | Activity::AtNamedBarrier { .. } => 1,
                Activity::AtClusterBarrier { .. } => 2,
                Activity::AtMbarrier { .. } | Activity::AtCounting { .. } => 3,
                Activity::Running | Activity::Exited => 4,
            })?;
        let mut deed = self.describe(waiter);
        if let Some(absent) = self.ids().find(|&other| self.holds_up(other, waiter)) {
            deed += &format!(", but {} {}", self.name(absent), self.describe(absent));
        }
        let kind = Fault::Deadlock;
        Some(Violation { kind, deed }.by(Some(self.name(waiter))))
    }

    /// Whether some threads of a block wait at its barrier, and others of it have exited.
    pub fn has_missed_barrier(&self) -> bool {
        self.blocks.iter().any(|block| {
            let any =
                |is_it: fn(Activity) -> bool| block.threads.iter().any(|it| is_it(it.activity));
            any(|it| it == Activity::Exited) && any(|it| matches!(it, Activity::AtBarrier { .. }))
        })
    }

    fn holds_up(&self, other: ThreadId, waiter: ThreadId) -> bool {
        let wait = self.thread(waiter).activity;
        let elsewhere_in_block = other.rank == waiter.rank && self.thread(other).activity != wait;
        match wait {
            Activity::AtShuffle { .. } => {
                elsewhere_in_block && other.thread / LANES == waiter.thread / LANES
            }
            Activity::AtBarrier { .. } => elsewhere_in_block,
            Activity::AtClusterBarrier { number } => self.thread(other).cluster_arrivals <= number,
            _ => false,
        }
    }

    fn describe(&self, id: ThreadId) -> String {
        match self.thread(id).activity {
            Activity::Running => "is running".into(),
            Activity::AtShuffle { .. } => "waits at a shuffle".into(),
            Activity::AtBarrier { .. } => match self.thread(id).line {
                Some(line) => format!("waits at `sync_threads` ({line})"),
                None => "waits at `sync_threads`".into(),
            },
            Activity::AtClusterBarrier { .. } => "waits at the cluster's barrier".into(),
            Activity::AtMbarrier { index, .. } => {
                format!("waits at {}", self.blocks[id.rank].mbarriers[index])
            }
            Activity::AtCounting { index, .. } => {
                format!("waits at {}", self.blocks[id.rank].counting[index])
            }
            Activity::AtNamedBarrier { name, .. } => format!("waits at the named barrier {name}"),
            Activity::Exited => "has exited".into(),
        }
    }

    fn ids(&self) -> impl Iterator<Item = ThreadId> {
        let threads = self.threads_per_block;
        (0..self.blocks.len())
            .flat_map(move |rank| (0..threads).map(move |thread| ThreadId { rank, thread }))
    }
}
