//! Sums down the columns, kept in shared memory in f32.

use super::{
    Span, Team,
    layout::SLOT_BYTES,
    team::{block_threads, thread_in_block},
};
use crate::{
    device::{shared, thread},
    element::{F32, Float},
    vector::Vector,
};

/// One running total for each column of each of a thread's spans.
#[derive(Clone, Copy)]
pub struct Totals {
    first_slot: u32,
    plane_bytes: u32,
}

impl Totals {
    /// Room among the team's stashes, if the totals are `wanted`.
    pub fn new<T: Float>(team: &Team, wanted: bool) -> Option<Self> {
        let slots = u32::from(wanted) * Vector::<T>::WIDE_PACKETS as u32;
        let (first_slot, plane_bytes) = team.allocate(slots);
        wanted.then_some(Self {
            first_slot,
            plane_bytes,
        })
    }

    /// Room for one span a thread, in a kernel that has no other use for shared memory.
    pub fn for_one_span() -> Self {
        Self {
            first_slot: shared::base() + thread_in_block() * SLOT_BYTES,
            plane_bytes: block_threads() * SLOT_BYTES,
        }
    }

    /// The shared memory that [`Self::for_one_span`] takes.
    pub const fn one_span_bytes(block_threads: u32) -> u32 {
        2 * block_threads * SLOT_BYTES
    }

    pub fn get<T: Float>(&self, span: Span<T>) -> Vector<T> {
        // SAFETY: the slots are this thread's, or in `merge` those of a thread that is idle.
        Vector::unpack_wide(|index| unsafe { shared::load(self.slot(span, index)) })
    }

    pub fn set<T: Float>(&self, span: Span<T>, values: Vector<T>) {
        for index in 0..Vector::<T>::WIDE_PACKETS {
            // SAFETY: the slots are this thread's.
            unsafe { shared::store(self.slot(span, index), values.pack::<F32>(index)) }
        }
    }

    /// Adds up the totals of the block's teams, which all have the same spans, in a fixed order.
    /// Every thread of the block calls this. It returns true in the team that has the result.
    pub fn merge<T: Float>(&self, spans: impl IntoIterator<Item = Span<T>> + Copy) -> bool {
        let team = thread::thread_idx_y();
        let mut teams = thread::block_dim_y();
        while teams > 1 {
            let half = teams.div_ceil(2);
            thread::sync_threads();
            if team + half < teams {
                let first_slot = self.first_slot + half * thread::block_dim_x() * SLOT_BYTES;
                let partner = Self {
                    first_slot,
                    ..*self
                };
                for span in spans {
                    self.set(span, self.get(span) + partner.get(span));
                }
            }
            teams = half;
        }
        // The last partner may not reuse its slots while they are being read.
        thread::sync_threads();
        team == 0
    }

    fn slot<T>(&self, span: Span<T>, index: usize) -> u32 {
        self.first_slot + span.slot_offset + index as u32 * self.plane_bytes
    }
}
