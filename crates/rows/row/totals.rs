//! Adds up vectors over the teams of a block, as a tree in shared memory.

use super::{
    Team,
    team::slots_offset,
    tiling::{SLOT_BYTES, SLOT_STEP},
};
use crate::{
    element::{F32, Float},
    reduce::thread_in_block,
    vector::Vector,
};
use core::array;
use rowfuse_device::{WARP_SIZE, hint::unhoisted, shared, thread, warp::warp_shuffle_xor};

/// Room in shared memory for some vectors of f32 from each thread.
pub(super) struct Totals {
    /// In the block.
    thread: u32,
    first_slot: u32,
    /// All the slots that a thread has, for any use.
    slots_each: u32,
    /// This thread's team, among the block's `teams` of `threads` each.
    pub team: u32,
    pub teams: u32,
    threads: u32,
}

impl Totals {
    /// The slots that one vector takes.
    const SLOTS: u32 = 2;

    /// In the place of the stashes, once no thread uses them.
    pub(super) fn over_stashes(team: &Team) -> Self {
        // Worked out anew, so that no register holds it during the rows.
        let thread = unhoisted(thread_in_block());
        Self {
            thread,
            first_slot: team.slots_of_block() + slots_offset(thread, team.tiling.plan.slots),
            slots_each: team.tiling.plan.slots,
            team: thread::thread_idx_y(),
            teams: thread::block_dim_y(),
            threads: thread::block_dim_x(),
        }
    }

    /// Room for one vector, in a block that has no other use for shared memory. Whatever its shape,
    /// it forms teams of `threads`, a power of two.
    pub fn alone(threads: u32) -> Self {
        let first_slot = shared::base() + slots_offset(thread_in_block(), Self::SLOTS);
        Self {
            thread: thread_in_block(),
            first_slot,
            slots_each: Self::SLOTS,
            team: thread_in_block() >> threads.trailing_zeros(),
            teams: (thread::block_dim_x() * thread::block_dim_y()) >> threads.trailing_zeros(),
            threads,
        }
    }

    pub fn place_in_team(&self) -> u32 {
        self.thread - self.team * self.threads
    }

    /// The shared memory that [`Self::alone`] takes.
    pub const fn bytes_alone(block_threads: u32) -> u32 {
        Self::SLOTS * block_threads * SLOT_BYTES
    }

    /// Adds over the threads that have the same place in their teams, as a tree with a fixed order.
    /// Every thread of the block calls this, and those of the first team get the result.
    pub fn merge<T: Float, const N: usize>(
        &self,
        mut sums: [Vector<T>; N],
    ) -> Option<[Vector<T>; N]> {
        let (team, mut teams) = (self.team, self.teams);
        while teams > 1 {
            // The upper half hands its sums to the lower half, and is then done.
            let half = teams.div_ceil(2);
            if (half..teams).contains(&team) {
                self.publish(sums);
            }
            thread::sync_threads();
            if team + half < teams {
                let theirs: [_; N] = self.published_by(self.thread + half * self.threads);
                sums = array::from_fn(|index| sums[index] + theirs[index]);
            }
            teams = half;
        }
        // The slots may be used again after this.
        thread::sync_threads();
        (team == 0).then_some(sums)
    }

    /// The same for one vector, by shuffles within a warp. A kernel that keeps sums has no registers for that.
    pub fn merge_quickly<T: Float>(&self, mut sum: Vector<T>) -> Option<Vector<T>> {
        let mut warps = Self { ..*self };
        while warps.threads < WARP_SIZE {
            sum = sum.map(|own| own + warp_shuffle_xor(own, warps.threads));
            (warps.team, warps.teams) = (warps.team / 2, warps.teams / 2);
            warps.threads *= 2;
        }
        let [total] = warps.merge([sum])?;
        (self.team == 0).then_some(total)
    }

    fn publish<T: Float, const N: usize>(&self, sums: [Vector<T>; N]) {
        for (index, sum) in sums.iter().enumerate() {
            for packet in 0..Vector::<T>::WIDE_PACKETS {
                // SAFETY: the slots are this thread's, and a barrier follows.
                unsafe {
                    shared::store(
                        slot(self.first_slot, index, packet),
                        sum.pack::<F32>(packet),
                    )
                }
            }
        }
    }

    fn published_by<T: Float, const N: usize>(&self, other: u32) -> [Vector<T>; N] {
        let [ours, theirs] = [self.thread, other].map(|of| slots_offset(of, self.slots_each));
        let first_slot = self.first_slot - ours + theirs;
        array::from_fn(|index| {
            // SAFETY: the other thread wrote them before a barrier.
            Vector::unpack_wide(|packet| unsafe { shared::load(slot(first_slot, index, packet)) })
        })
    }
}

fn slot(first_slot: u32, vector: usize, packet: usize) -> u32 {
    first_slot + (Totals::SLOTS * vector as u32 + packet as u32) * SLOT_STEP
}
