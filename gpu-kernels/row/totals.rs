//! Adds up the sums that a block's teams have taken down the same columns.

use super::{
    Team,
    layout::{SLOT_BYTES, SLOT_STEP},
    team::{slots_offset, thread_in_block},
};
use crate::{
    device::{shared, thread},
    element::{F32, Float},
    vector::Vector,
};
use core::array;

/// Room in shared memory for `N` vectors of f32 from each thread.
pub struct Totals<const N: usize> {
    first_slot: u32,
    /// All the slots that a thread has, for any use.
    slots_each: u32,
}

impl<const N: usize> Totals<N> {
    pub const SLOTS: u32 = 2 * N as u32;

    /// Room among the team's stashes.
    pub fn new(team: &Team) -> Self {
        Self {
            first_slot: team.allocate(Self::SLOTS),
            slots_each: team.layout.slots,
        }
    }

    /// Room in a kernel that has no other use for shared memory.
    pub fn alone() -> Self {
        let first_slot = shared::base() + slots_offset(thread_in_block(), Self::SLOTS);
        Self {
            first_slot,
            slots_each: Self::SLOTS,
        }
    }

    /// The shared memory that [`Self::alone`] takes.
    pub const fn bytes_alone(block_threads: u32) -> u32 {
        Self::SLOTS * block_threads * SLOT_BYTES
    }

    /// Adds over the threads that have the same `thread_idx_x`, as a tree with a fixed order.
    /// Every thread of the block calls this, and those of the first team get the result.
    pub fn merge<T: Float>(&self, mut sums: [Vector<T>; N]) -> Option<[Vector<T>; N]> {
        let team = thread::thread_idx_y();
        let mut teams = thread::block_dim_y();
        while teams > 1 {
            // The upper half hands its sums to the lower half, and is then done.
            let half = teams.div_ceil(2);
            if (half..teams).contains(&team) {
                self.publish(sums);
            }
            thread::sync_threads();
            if team + half < teams {
                let theirs = self.published_by(thread_in_block() + half * thread::block_dim_x());
                sums = array::from_fn(|index| sums[index] + theirs[index]);
            }
            teams = half;
        }
        // The slots may be used again after this.
        thread::sync_threads();
        (team == 0).then_some(sums)
    }

    fn publish<T: Float>(&self, sums: [Vector<T>; N]) {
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

    fn published_by<T: Float>(&self, other: u32) -> [Vector<T>; N] {
        let [ours, theirs] = [thread_in_block(), other].map(|of| slots_offset(of, self.slots_each));
        let first_slot = self.first_slot - ours + theirs;
        array::from_fn(|index| {
            // SAFETY: the other thread wrote them before a barrier.

            Vector::unpack_wide(|packet| unsafe { shared::load(slot(first_slot, index, packet)) })
        })
    }
}

fn slot(first_slot: u32, vector: usize, packet: usize) -> u32 {
    first_slot + (2 * vector + packet) as u32 * SLOT_STEP
}
