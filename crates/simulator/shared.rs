//! A block's shared memory, with a record for each word of who last wrote and read it.
//!
//! Races are found from those records and not from wrong values, so they are found in whichever
//! order the threads happen to run.

use crate::block::Change;
use crate::fault::{Access, Checked, violation};
use crate::mbarrier::{Mbarrier, Phase, Progress};
use rowfuse_device::{Packet, WARP_SIZE};
use std::ops::Range;

/// The thread that makes an access, and when.
#[derive(Clone, Copy)]
pub struct Accessor {
    pub thread: u16,
    /// The block's time at its last barrier. Accesses with the same epoch are unordered.
    pub epoch: u32,
    /// The block's time at the last shuffle or barrier of the thread's warp.
    pub stage: u32,
}

#[derive(Clone, Copy, Default)]
enum Content {
    #[default]
    Nothing,
    Stored {
        thread: u16,
        epoch: u32,
    },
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
}

#[derive(Clone, Copy, Default)]
struct Word {
    value: u32,
    content: Content,
    /// The epoch of the last read, or 0.
    read_in: u32,
    /// Two of that epoch's readers, different if possible: one is then not the next writer.
    readers: [u16; 2],
}

/// A packet from a `send`.
struct Delivery {
    phase: Phase,
    /// For each warp, the stage at which it last read the packet, or 0.
    read_at: Progress,
}

#[derive(Default)]
pub struct SharedMemory {
    words: Vec<Word>,
    deliveries: Vec<Delivery>,
}

impl SharedMemory {
    pub fn reset(&mut self, bytes: u32) {
        self.words.clear();
        self.words.resize(bytes as usize / 4, Word::default());
        self.deliveries.clear();
    }

    #[inline]
    pub fn load(
        &mut self,
        by: Accessor,
        address: u32,
        values: &mut [u32],
        mbarriers: &[Mbarrier],
    ) -> Checked {
        let access = Access::shared("reads", address, size_of_val(values));
        let range = self.locate(access)?;
        for (word, value) in self.words[range].iter_mut().zip(values) {
            match word.content {
                Content::Nothing => {
                    violation!(Uninitialised, "{access}, which nothing has written")
                }
                Content::Sent(index) => {
                    let delivery = &mut self.deliveries[index as usize];
                    delivery.check_received(by, access, mbarriers)?;
                    delivery.read_at[usize::from(by.thread) / WARP_SIZE as usize] = by.stage;
                }
                _ => word.check_write_has_ended(by, access)?,
            }
            if word.read_in != by.epoch {
                (word.read_in, word.readers) = (by.epoch, [by.thread; 2]);
            } else if word.readers[0] != by.thread {
                word.readers[1] = by.thread;
            }
            *value = word.value;
        }
        Ok(())
    }

    #[inline]
    pub fn store(
        &mut self,
        by: Accessor,
        address: u32,
        values: &[u32],
        mbarriers: &[Mbarrier],
    ) -> Checked {
        let access = Access::shared("writes", address, size_of_val(values));
        self.overwrite(by, access, values, by.stored(), mbarriers)
    }

    pub fn update(&mut self, by: Accessor, address: u32, change: Change) -> Checked<u32> {
        let access = Access::shared("updates", address, 4);
        let index = self.locate(access)?.start;
        let word = &mut self.words[index];
        match word.content {
            Content::Nothing => violation!(Uninitialised, "{access}, which nothing has written"),
            Content::Sent(_) => violation!(Race, "{access}, which another block writes"),
            Content::Updated { .. } => {}
            _ => word.check_write_has_ended(by, access)?,
        }
        word.check_reads_have_ended(by, access)?;
        let old = word.value;
        (word.value, word.content) = (change(old), Content::Updated { epoch: by.epoch });
        Ok(old)
    }

    /// The words are put in place at once, but nobody may touch them until `finish_copy`.
    #[inline]
    pub fn start_copy(
        &mut self,
        by: Accessor,
        slot: u32,
        words: &[u32],
        mbarriers: &[Mbarrier],
    ) -> Checked {
        let access = Access::shared("starts a copy to", slot, size_of_val(words));
        let content = Content::InFlight { thread: by.thread };
        self.overwrite(by, access, words, content, mbarriers)
    }

    pub fn finish_copy(&mut self, by: Accessor, slot: u32, words: usize) {
        for word in &mut self.words[slot as usize / 4..][..words] {
            word.content = by.stored();
        }
    }

    /// Sets 8 bytes aside for an mbarrier.
    pub fn reserve(&mut self, by: Accessor, address: u32, mbarriers: &[Mbarrier]) -> Checked {
        let access = Access::shared("makes an mbarrier of", address, 8);
        self.overwrite(by, access, &[0; 2], Content::Mbarrier, mbarriers)
    }

    /// Takes a packet for `phase`, from a sender who knows that each warp here has reached `known`.
    pub fn deliver(
        &mut self,
        slot: u32,
        packet: Packet,
        phase: Phase,
        known: &Progress,
        mbarriers: &[Mbarrier],
    ) -> Checked {
        let access = Access::shared("sends", slot, size_of::<Packet>());
        let range = self.locate(access)?;
        let mut index = self.deliveries.len();
        for word in &self.words[range.clone()] {
            match word.content {
                Content::Nothing => {}
                Content::Sent(earlier) => index = earlier as usize,
                _ => violation!(Race, "{access}, which its block uses for something else"),
            }
        }
        let delivery = Delivery {
            phase,
            read_at: Progress::default(),
        };
        match self.deliveries.get_mut(index) {
            Some(earlier) => {
                earlier.check_done_with(known, access, mbarriers)?;
                *earlier = delivery;
            }
            None => self.deliveries.push(delivery),
        }
        for (word, value) in self.words[range].iter_mut().zip(packet) {
            (word.value, word.content) = (value, Content::Sent(index as u32));
        }
        Ok(())
    }

    #[inline]
    fn overwrite(
        &mut self,
        by: Accessor,
        access: Access,
        values: &[u32],
        content: Content,
        mbarriers: &[Mbarrier],
    ) -> Checked {
        let range = self.locate(access)?;
        for (word, &value) in self.words[range].iter_mut().zip(values) {
            match word.content {
                Content::Sent(index) => {
                    self.deliveries[index as usize].check_received(by, access, mbarriers)?
                }
                _ => word.check_write_has_ended(by, access)?,
            }
            word.check_reads_have_ended(by, access)?;
            (word.value, word.content) = (value, content);
        }
        Ok(())
    }

    #[inline]
    fn locate(&self, access: Access) -> Checked<Range<usize>> {
        let start = access.aligned_to(access.bytes)?.address as usize;
        let size = 4 * self.words.len();
        if start + access.bytes > size {
            violation!(OutOfBounds, "{access}, but a block has {size} bytes");
        }
        Ok(start / 4..(start + access.bytes) / 4)
    }
}

impl Accessor {
    fn stored(self) -> Content {
        let Self { thread, epoch, .. } = self;
        Content::Stored { thread, epoch }
    }
}

impl Word {
    #[inline]
    fn check_reads_have_ended(&self, by: Accessor, access: Access) -> Checked {
        if self.read_in == by.epoch
            && let Some(reader) = self.readers.iter().find(|&&reader| reader != by.thread)
        {
            violation!(
                Race,
                "{access}, which thread {reader} has read since the last barrier"
            );
        }
        Ok(())
    }

    #[inline]
    fn check_write_has_ended(&self, by: Accessor, access: Access) -> Checked {
        match self.content {
            Content::Stored { thread, epoch } if epoch == by.epoch && thread != by.thread => {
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
    fn check_received(&self, by: Accessor, access: Access, mbarriers: &[Mbarrier]) -> Checked {
        if mbarriers[self.phase.mbarrier].phases_seen_by(by.thread.into()) <= self.phase.number {
            violation!(
                Race,
                "{access}, without having received the phase that sends a packet there"
            );
        }
        Ok(())
    }

    fn check_done_with(&self, known: &Progress, access: Access, mbarriers: &[Mbarrier]) -> Checked {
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
