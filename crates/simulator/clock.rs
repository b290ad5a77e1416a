//! What a warp knows to have happened, where barriers of the whole block do not tell.
//!
//! Each warp of the cluster has a time, which moves on whenever it signals, and each counting
//! mbarrier has the number of its phases. A signal carries all that its warp knows.

/// A block has this many warps, and then as many mbarriers, among the keepers of time.
const PER_BLOCK: usize = 32;
pub const MAX_MBARRIERS: usize = 32;

/// One of the keepers of time reaching a time.
#[derive(Clone, Copy, PartialEq)]
pub struct Event {
    keeper: usize,
    pub time: u32,
}

impl Event {
    pub fn of_warp(rank: usize, warp: usize, time: u32) -> Self {
        let keeper = rank * (PER_BLOCK + MAX_MBARRIERS) + warp;
        Self { keeper, time }
    }

    pub fn of_mbarrier(rank: usize, index: usize, phases: u32) -> Self {
        Self::of_warp(rank, PER_BLOCK + index, phases)
    }
}

/// The latest time that is known of each keeper. It stays empty in a kernel that has no pipeline.
#[derive(Clone, Default)]
pub struct Clock(Vec<u32>);

impl Clock {
    #[inline]
    pub fn knows(&self, event: Event) -> bool {
        self.0
            .get(event.keeper)
            .is_some_and(|&time| time >= event.time)
    }

    pub fn learn(&mut self, event: Event) {
        self.0.resize(self.0.len().max(event.keeper + 1), 0);
        self.0[event.keeper] = event.time.max(self.0[event.keeper]);
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (time, &other) in self.0.iter_mut().zip(&other.0) {
            *time = other.max(*time);
        }
    }
}
