//! Shared memory as TMA and `wgmma` use it, in lines of 128 bytes. They work beside the threads, so a
//! line is in use from the start of a read until some warp has waited for it, and has said so.

use super::{Accessor, SharedMemory, records::Content};
use crate::clock::{Clock, Event};
use crate::fault::{Access, Checked, violation};
use crate::pipelines::Words;
use rowfuse_device::tma::{ROW_BYTES, swizzled};

#[derive(Clone, Default)]
pub struct Line {
    /// The end of the mbarrier's phase in which TMA last filled it.
    filled: Option<Event>,
    reads_in_flight: u32,
    /// For each warp that has read it since it was written, the end of its last read.
    read: Vec<(usize, Event)>,
}

pub fn index_of(address: u32) -> usize {
    (address / ROW_BYTES) as usize
}

impl Line {
    pub fn check_filled(&self, known: &Clock, access: Access) -> Checked {
        if self.filled.is_some_and(|end| !known.knows(end)) {
            violation!(
                CopyInFlight,
                "{access}, a stage that it has not waited for TMA to fill"
            );
        }
        Ok(())
    }

    /// A warp's own reads have ended by the time that it does anything else.
    pub fn check_free(&self, warp: Option<usize>, known: &Clock, access: Access) -> Checked {
        self.check_filled(known, access)?;
        if self.reads_in_flight > 0 {
            violation!(
                Race,
                "{access}, a stage that a `wgmma` or a TMA store is still reading"
            );
        }
        let is_unknown =
            |&&(reader, end): &&(usize, Event)| Some(reader) != warp && !known.knows(end);
        if let Some((reader, _)) = self.read.iter().find(is_unknown) {
            violation!(
                Race,
                "{access}, a stage that warp {reader} may still be using"
            );
        }
        Ok(())
    }

    pub fn fill(&mut self, end: Event) {
        self.filled = Some(end);
        self.read.clear();
    }

    /// Only lines that TMA or `wgmma` touch need to know of ordinary reads.
    pub fn note_read(&mut self, warp: usize, now: Event) {
        if self.filled.is_some() {
            self.set_reader(warp, now);
        }
    }

    pub fn start_read(&mut self) {
        self.reads_in_flight += 1;
    }

    pub fn end_read(&mut self, warp: usize, now: Event) {
        self.reads_in_flight -= 1;
        self.set_reader(warp, now);
    }

    pub fn is_being_read(&self) -> bool {
        self.reads_in_flight > 0
    }

    fn set_reader(&mut self, warp: usize, end: Event) {
        self.read.retain(|(other, _)| *other != warp);
        self.read.push((warp, end));
    }
}

/// The accesses of TMA and `wgmma`. A line's address is a multiple of its size.
impl SharedMemory {
    /// `words` are the indices and values of neighbours in one line, in any order.
    pub fn fill_line(&mut self, by: Accessor, words: &[(usize, u32)], end: Event) -> Checked {
        let address = 4 * words.iter().map(|(index, _)| *index).min().unwrap_or(0) as u32;
        let access = Access::shared("has TMA write", address, 4 * words.len());
        self.locate(access)?;
        let line = self.line(address);
        line.check_free((by.thread != u16::MAX).then(|| by.warp()), by.known, access)?;
        line.fill(end);
        for &(index, value) in words {
            for word in self.records(index, 0..4) {
                word.check_write_has_ended(by, access)?;
                word.check_reads_have_ended(by, access)?;
            }
            let word = &mut self.words[index];
            (word.value, word.content) = (value, Content::Filled);
        }
        Ok(())
    }

    /// `fences` tells how often a thread has fenced by now.
    pub fn start_reading_line(
        &mut self,
        by: Accessor,
        address: u32,
        fences: &dyn Fn(u16) -> u32,
    ) -> Checked<Words> {
        let access = Access::shared("has TMA or `wgmma` read", address, ROW_BYTES as usize);
        self.locate(access)?;
        let line = self.line(address);
        line.check_filled(by.known, access)?;
        line.start_read();
        let mut words = Words::default();
        for (at, value) in words.iter_mut().enumerate() {
            let index = word_in_line(address, at);
            *value = self.words[index].value;
            for word in self.records(index, 0..4) {
                match word.content {
                    Content::Filled => {}
                    Content::Nothing => {
                        violation!(Uninitialised, "{access}, which nothing has written")
                    }
                    Content::Stored {
                        thread,
                        fences: before,
                        ..
                    } if fences(thread) as u16 == before => {
                        violation!(
                            Race,
                            "{access}, which thread {thread} has written with no `tma::fence` since"
                        )
                    }
                    _ => word.check_write_has_ended(by, access)?,
                }
            }
        }
        Ok(words)
    }

    pub fn end_reading_line(&mut self, by: Accessor, address: u32) {
        self.line(address).end_read(by.warp(), by.now());
    }

    pub fn has_lines(&self) -> bool {
        !self.lines.is_empty()
    }

    pub fn is_being_read(&self) -> bool {
        self.lines.iter().any(Line::is_being_read)
    }

    fn line(&mut self, address: u32) -> &mut Line {
        let count = (4 * self.words.len()).div_ceil(ROW_BYTES as usize);
        self.lines.resize_with(count, Line::default);
        &mut self.lines[index_of(address)]
    }
}

/// The index of the word that holds word `at` of the line at `address`.
pub fn word_in_line(address: u32, at: usize) -> usize {
    swizzled(address / ROW_BYTES, at as u32 / 4) as usize / 4 + at % 4
}
