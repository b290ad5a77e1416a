//! The barriers of some of a block's threads: mbarriers that count arrivals, and named barriers.

use crate::clock::{Clock, Event};
use crate::fault::{Checked, violation};
use crate::mbarrier::Origin;
use std::fmt;

pub struct Counting {
    pub address: u32,
    pub origin: Origin,
    count: u32,
    arrivals: u32,
    /// Those announced, less those delivered. They may come in either order.
    bytes_due: i64,
    /// Its `time` is the number of phases that have ended.
    ended: Event,
    gathered: Clock,
    /// What a thread learns by waiting for the last phase that has ended.
    pub published: Clock,
}

impl Counting {
    pub fn new(address: u32, origin: Origin, count: u32, identity: Event) -> Self {
        Self {
            address,
            origin,
            count,
            arrivals: 0,
            bytes_due: 0,
            ended: identity,
            gathered: Clock::default(),
            published: Clock::default(),
        }
    }

    pub fn has_ended(&self, parity: u32) -> bool {
        self.ended.time % 2 != parity % 2
    }

    pub fn arrive(&mut self, known: &Clock, expected_bytes: u32) -> Checked {
        if self.arrivals == self.count {
            violation!(Mbarrier, "arrives once too often at {self}");
        }
        self.gathered.join(known);
        self.arrivals += 1;
        self.count_bytes(expected_bytes.into());
        Ok(())
    }

    /// Counts bytes that have come, and returns the end of their phase.
    pub fn deliver(&mut self, bytes: u32) -> Event {
        let mut end = self.ended;
        end.time += 1;
        self.count_bytes(-i64::from(bytes));
        end
    }

    fn count_bytes(&mut self, change: i64) {
        self.bytes_due += change;
        if (self.arrivals, self.bytes_due) == (self.count, 0) {
            self.arrivals = 0;
            self.ended.time += 1;
            self.gathered.learn(self.ended);
            self.published.clone_from(&self.gathered);
        }
    }
}

impl fmt::Display for Counting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            address,
            count,
            arrivals,
            bytes_due,
            ..
        } = self;
        let phase = self.ended.time;
        write!(f, "the mbarrier at shared address {address:#x} ")?;
        write!(
            f,
            "(phase {phase}: {arrivals} of {count} arrivals, {bytes_due} bytes due)"
        )
    }
}

#[derive(Clone, Default)]
pub struct Named {
    pub passes: u32,
    arrivals: u32,
    gathered: Clock,
    pub published: Clock,
}

impl Named {
    pub fn arrive(&mut self, known: &Clock, threads: u32) {
        self.gathered.join(known);
        self.arrivals += 1;
        if self.arrivals == threads {
            (self.arrivals, self.passes) = (0, self.passes + 1);
            self.published.clone_from(&self.gathered);
        }
    }
}
