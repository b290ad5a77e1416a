//! Who has written and read a word of shared memory, and whether another access may follow.

use crate::clock::{Clock, Event};
use crate::fault::{Access, Checked, violation};
use crate::mbarrier::{Mbarrier, Phase, Progress};
use rowfuse_device::WARP_SIZE;
use std::ops::Range;

/// The thread that makes an access, and when.
#[derive(Clone, Copy)]
pub struct Accessor<'a> {
    pub rank: usize,
    pub thread: u16,
    /// The block's time at its last barrier. Only the clocks order accesses with the same epoch.
    pub epoch: u32,
    /// The block's time at the last shuffle or barrier of the thread's warp.
    pub stage: u32,
    /// Its warp's time among the clocks, and what that warp knows.
    pub time: u32,
    pub known: &'a Clock,
    /// How often it has called `tma::fence`.
    pub fences: u32,
}

#[derive(Clone, Copy, Default)]
pub enum Content {
    #[default]
    Nothing,
    Stored {
        thread: u16,
        fences: u16,
        epoch: u32,
        time: u32,
    },
    /// By TMA. Its line has the records.
    Filled,
    /// By atomics, which race with every other kind of access and not with each other.
    Updated {
        epoch: u32,
    },
    InFlight {
        thread: u16,
    },
    /// An index into `deliveries`.
    Sent(u32),
    Mbarrier,
    /// Its bytes have been accessed apart. This is an index into `bytes`.
    Split(u32),
}

#[derive(Clone, Copy, Default)]
pub struct Word {
    pub value: u32,
    pub content: Content,
    /// The epoch of the last read, or 0.
    pub read_in: u32,
    /// Two of that epoch's readers, different if possible: one is then not the next writer.
    pub readers: [u16; 2],
    pub read_at: [u32; 2],
}

/// A packet from a `send`.
pub struct Delivery {
    pub phase: Phase,
    /// For each warp, the stage at which it last read the packet, or 0.
    pub read_at: Progress,
}

impl Accessor<'_> {
    pub fn stored(self) -> Content {
        let Self {
            thread,
            epoch,
            time,
            ..
        } = self;
        let fences = self.fences as u16;
        Content::Stored {
            thread,
            fences,
            epoch,
            time,
        }
    }

    pub fn warp(self) -> usize {
        usize::from(self.thread) / WARP_SIZE as usize
    }

    pub fn now(self) -> Event {
        Event::of_warp(self.rank, self.warp(), self.time)
    }

    /// Whether this comes after what `thread` did at its warp's time `time`, in the same epoch.
    #[inline]
    pub fn follows(self, thread: u16, time: u32) -> bool {
        thread == self.thread
            || self.known.knows(
                Self {
                    thread,
                    time,
                    ..self
                }
                .now(),
            )
    }
}

/// The record of a word, or if it is split, those of some of its bytes.
#[inline(always)]
pub fn records<'a>(
    word: &'a mut Word,
    bytes: &'a mut [[Word; 4]],
    part: Range<usize>,
) -> &'a mut [Word] {
    match word.content {
        Content::Split(index) => &mut bytes[index as usize][part],
        _ => std::slice::from_mut(word),
    }
}

impl Word {
    #[inline]
    pub fn note_read(&mut self, by: Accessor) {
        if self.read_in != by.epoch {
            (self.read_in, self.readers, self.read_at) = (by.epoch, [by.thread; 2], [by.time; 2]);
        } else {
            let place = usize::from(self.readers[0] != by.thread);
            (self.readers[place], self.read_at[place]) = (by.thread, by.time);
        }
    }

    #[inline]
    pub fn check_reads_have_ended(&self, by: Accessor, access: Access) -> Checked {
        if self.read_in == by.epoch
            && let Some((reader, _)) = (self.readers.into_iter().zip(self.read_at))
                .find(|&(reader, time)| !by.follows(reader, time))
        {
            violation!(
                Race,
                "{access}, which thread {reader} has read since the last barrier"
            );
        }
        Ok(())
    }

    #[inline]
    pub fn check_write_has_ended(&self, by: Accessor, access: Access) -> Checked {
        match self.content {
            Content::Stored {
                thread,
                epoch,
                time,
                ..
            } if epoch == by.epoch && !by.follows(thread, time) => {
                violation!(
                    Race,
                    "{access}, which thread {thread} has written since the last barrier"
                )
            }
            Content::Updated { epoch } if epoch == by.epoch => {
                violation!(
                    Race,
                    "{access}, which an atomic has changed since the last barrier"
                )
            }
            Content::InFlight { thread } => violation!(
                CopyInFlight,
                "{access}, before thread {thread} has waited for its copy there"
            ),
            Content::Mbarrier => violation!(Mbarrier, "{access}, which holds an mbarrier"),
            _ => Ok(()),
        }
    }
}

impl Delivery {
    #[inline]
    pub fn check_received(&self, by: Accessor, access: Access, mbarriers: &[Mbarrier]) -> Checked {
        if mbarriers[self.phase.mbarrier].phases_seen_by(by.thread.into()) <= self.phase.number {
            violation!(
                Race,
                "{access}, without having received the phase that sends a packet there"
            );
        }
        Ok(())
    }

    pub fn check_done_with(
        &self,
        known: &Progress,
        access: Access,
        mbarriers: &[Mbarrier],
    ) -> Checked {
        if mbarriers[self.phase.mbarrier].phases_ended() <= self.phase.number {
            violation!(Race, "{access}, over a packet whose phase has not ended");
        }
        let mut warps = self.read_at.iter().zip(known);
        if let Some(warp) = warps.position(|(&read, &known)| read != 0 && read >= known) {
            violation!(Race, "{access}, which warp {warp} may still be reading");
        }
        Ok(())
    }
}
