//! A block's shared memory, with a record for each word of who last wrote and read it.
//!
//! Races are found from those records and not from wrong values, so they are found in whichever
//! order the threads happen to run.

mod lines;
mod records;

pub use records::Accessor;

use crate::block::Change;
use crate::fault::{Access, Checked, violation};
use crate::mbarrier::{Mbarrier, Phase, Progress};
use lines::Line;
pub use lines::word_in_line;
use records::{Content, Delivery, Word, records};
use rowfuse_device::Packet;
use std::{collections::BTreeMap, ops::Range};

#[derive(Default)]
pub struct SharedMemory {
    words: Vec<Word>,
    bytes: Vec<[Word; 4]>,
    /// The addresses of the fixed arrays, by name and size.
    arrays: BTreeMap<(u64, u32), u32>,
    deliveries: Vec<Delivery>,
    /// Empty until TMA or `wgmma` touch the block.
    lines: Vec<Line>,
}

impl SharedMemory {
    pub fn reset(&mut self, bytes: u32) {
        self.words.clear();
        self.words
            .resize(bytes.div_ceil(4) as usize, Word::default());
        self.bytes.clear();
        self.arrays.clear();
        self.deliveries.clear();
        self.lines.clear();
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
        for (index, value) in range.zip(values) {
            *value = self.read(by, access, index, 0..4, mbarriers)?;
        }
        Ok(())
    }

    pub fn load_bytes(
        &mut self,
        by: Accessor,
        address: u32,
        bytes: &mut [u8],
        mbarriers: &[Mbarrier],
    ) -> Checked {
        let access = Access::shared("reads", address, bytes.len());
        let (index, part) = self.split(access)?;
        let word = self.read(by, access, index, part.clone(), mbarriers)?;
        bytes.copy_from_slice(&word.to_le_bytes()[part]);
        Ok(())
    }

    pub fn store_bytes(
        &mut self,
        by: Accessor,
        address: u32,
        bytes: &[u8],
        mbarriers: &[Mbarrier],
    ) -> Checked {
        let access = Access::shared("writes", address, bytes.len());
        let (index, part) = self.split(access)?;
        self.write(by, access, index, part.clone(), by.stored(), mbarriers)?;
        bytemuck::bytes_of_mut(&mut self.words[index].value)[part].copy_from_slice(bytes);
        Ok(())
    }

    /// The address of an array of a fixed size. It is added after the launch's bytes at its first use.
    pub fn array(&mut self, name: u64, bytes: u32) -> u32 {
        *self.arrays.entry((name, bytes)).or_insert_with(|| {
            let start = self.words.len().next_multiple_of(4);
            self.words
                .resize(start + bytes.div_ceil(4) as usize, Word::default());
            4 * start as u32
        })
    }

    /// Gives each byte of an access's word a record of its own. Returns the word and the bytes.
    fn split(&mut self, access: Access) -> Checked<(usize, Range<usize>)> {
        let (index, first) = (self.locate(access)?.start, access.address as usize % 4);
        if !matches!(self.words[index].content, Content::Split(_)) {
            self.bytes.push([self.words[index]; 4]);
            self.words[index].content = Content::Split(self.bytes.len() as u32 - 1);
        }
        Ok((index, first..first + access.bytes))
    }

    #[inline]
    fn records(&mut self, index: usize, part: Range<usize>) -> &mut [Word] {
        records(&mut self.words[index], &mut self.bytes, part)
    }

    /// Checks and notes a read of some bytes of a word, and returns all of it.
    #[inline(always)]
    fn read(
        &mut self,
        by: Accessor,
        access: Access,
        index: usize,
        part: Range<usize>,
        mbarriers: &[Mbarrier],
    ) -> Checked<u32> {
        if let Some(line) = self.lines.get_mut(lines::index_of(4 * index as u32)) {
            line.check_filled(by.known, access)?;
            line.note_read(by.warp(), by.now());
        }
        for word in records(&mut self.words[index], &mut self.bytes, part) {
            match word.content {
                Content::Nothing => {
                    violation!(Uninitialised, "{access}, which nothing has written")
                }
                Content::Sent(index) => {
                    let delivery = &mut self.deliveries[index as usize];
                    delivery.check_received(by, access, mbarriers)?;
                    delivery.read_at[by.warp()] = by.stage;
                }
                _ => word.check_write_has_ended(by, access)?,
            }
            word.note_read(by);
        }
        Ok(self.words[index].value)
    }

    /// The same for a write, but for its value.
    #[inline(always)]
    fn write(
        &mut self,
        by: Accessor,
        access: Access,
        index: usize,
        part: Range<usize>,
        content: Content,
        mbarriers: &[Mbarrier],
    ) -> Checked {
        if let Some(line) = self.lines.get(lines::index_of(4 * index as u32)) {
            line.check_free(Some(by.warp()), by.known, access)?;
        }
        for word in records(&mut self.words[index], &mut self.bytes, part) {
            match word.content {
                Content::Sent(index) => {
                    self.deliveries[index as usize].check_received(by, access, mbarriers)?
                }
                _ => word.check_write_has_ended(by, access)?,
            }
            word.check_reads_have_ended(by, access)?;
            word.content = content;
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

    pub fn update(
        &mut self,
        by: Accessor,
        address: u32,
        bytes: usize,
        change: Change,
    ) -> Checked<u64> {
        let access = Access::shared("updates", address, bytes);
        let range = self.locate(access)?;
        let old = (self.words[range.clone()].iter())
            .rfold(0, |high, word| high << 32 | u64::from(word.value));
        let mut new = change(old);
        for index in range {
            for word in self.records(index, 0..4) {
                match word.content {
                    Content::Nothing => {
                        violation!(Uninitialised, "{access}, which nothing has written")
                    }
                    Content::Sent(_) => violation!(Race, "{access}, which another block writes"),
                    Content::Updated { .. } => {}
                    _ => word.check_write_has_ended(by, access)?,
                }
                word.check_reads_have_ended(by, access)?;
                word.content = Content::Updated { epoch: by.epoch };
            }
            (self.words[index].value, new) = (new as u32, new >> 32);
        }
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
        for index in (slot as usize / 4..).take(words) {
            self.records(index, 0..4)
                .iter_mut()
                .for_each(|word| word.content = by.stored());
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
        for (index, &value) in self.locate(access)?.zip(values) {
            self.write(by, access, index, 0..4, content, mbarriers)?;
            self.words[index].value = value;
        }
        Ok(())
    }

    #[inline]
    fn locate(&self, access: Access) -> Checked<Range<usize>> {
        let start = access.aligned_to(access.bytes)?.address as usize;
        let size = 4 * self.words.len();
        if size == 0 {
            violation!(
                OutOfBounds,
                "{access}, but the launch has no shared memory: see `Grid::with_shared_bytes`"
            );
        }
        if start + access.bytes > size {
            violation!(OutOfBounds, "{access}, but a block has {size} bytes");
        }
        Ok(start / 4..(start + access.bytes) / 4)
    }
}
