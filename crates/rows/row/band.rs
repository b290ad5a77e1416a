//! Reads the stashes of a block's teams by columns, after they have put FP8 bytes there.

use super::{Held, Team, team::slots_offset, tiling::SLOT_STEP};
use crate::reduce::thread_in_block;
use core::array;
use rowfuse_device::{cluster, hint::unhoisted, shared, thread};

/// The teams of such a block, and so the rows of its band. A column of them fills one sector.
pub const BAND_ROWS: u32 = 32;

/// Four columns of 16 rows.
pub(super) struct Patch {
    pub first_row: u32,
    pub first_column: u32,
    /// One for each row.
    pub words: [u32; 16],
}

impl Team {
    /// Shares out the band among the block's threads, all of which call this once they have
    /// replaced each of their spans in `held` by its eight bytes, twice. The framing is aligned.
    pub(super) fn for_each_patch(&self, held: &Held, take: impl Fn(Patch)) {
        let (threads, plan) = (thread::block_dim_x(), &self.tiling.plan);
        let offset_of = |thread| slots_offset(thread, plan.slots);
        let first_slot = held.first_slot - offset_of(thread_in_block());
        let spans = plan.steps * threads;
        // A team's threads are a power of two, so each bit of a row's number adds to its offset.
        let strides = [1, 2, 4, 8].map(|rows| unhoisted(offset_of(rows * threads)));
        thread::sync_threads();

        // Neighbouring threads take the two halves of the band, so that one store fills a sector.
        let mut patch = thread_in_block();
        while patch < 4 * spans {
            let (half, word, span) = (patch % 2, patch / 2 % 2, patch / 4);
            let (step, lane) = (span >> threads.trailing_zeros(), span & (threads - 1));
            // Each half reads a copy of its own, in other banks.
            let top = first_slot
                + offset_of(16 * half * threads + lane)
                + (step * SLOT_STEP + 8 * half + 4 * word);
            let words = array::from_fn(|row| {
                let down = (0..4).map(|bit| (row as u32 >> bit & 1) * strides[bit]);
                // SAFETY: the owner wrote the slot before the barrier, and does not use it again.
                unsafe { shared::load_word(top + down.sum::<u32>()) }
            });
            take(Patch {
                first_row: self.first_row_of_block().index + 16 * half,
                first_column: (cluster::rank() * spans + span) * 8 + 4 * word,
                words,
            });
            patch += threads * BAND_ROWS;
        }
    }
}
