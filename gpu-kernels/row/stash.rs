//! Keeps rows on chip, so that device memory is read once however many passes a kernel makes.
//!
//! Each thread has slots of its own in shared memory, so no barrier guards them. They serve as
//! registers that a loop can index, and that fill in the background.

use super::{Line, Row, Source, Span, Spans, Team};
use crate::{
    device::{Eviction, shared},
    element::Float,
    vector::Vector,
};

pub struct Stash<S> {
    source: S,
    on_chip: bool,
    /// Whether the source is the same for every row, so that one fetch is enough.
    constant: bool,
    eviction: Eviction,
    first_slot: u32,
    plane_bytes: u32,
}

impl<S: Source> Stash<S> {
    /// Room for a row in each of the team's stages.
    pub fn new(team: &Team, source: S) -> Self {
        let layout = &team.layout;
        let stages = u32::from(layout.on_chip) * layout.stages;
        let (first_slot, plane_bytes) = team.allocate(stages * source.format().slots());
        let (on_chip, eviction) = (layout.on_chip, layout.eviction);
        Self {
            source,
            on_chip,
            constant: false,
            eviction,
            first_slot,
            plane_bytes,
        }
    }

    /// Starts to bring a row on chip. Call it from the `fetch` of [`Team::rows`].
    pub fn fetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        if self.on_chip && self.source.is_present() && (row.is_first || !self.constant) {
            let held = self.at(row);
            for span in spans.of(row) {
                // SAFETY: the slots are this thread's, and `Team::rows` waits before they are read.
                unsafe { held.line.fetch(span, held.slots(span), self.eviction) }
            }
        }
    }

    /// Asks for a row to be brought into L2. Call it from the `prefetch` of [`Team::start`].
    /// A vector is asked for by one team only, since L2 serves them all.
    pub fn prefetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        if self.source.is_present() && (row.index == 0 || !self.constant) {
            let line = self.source.line(row);
            spans
                .of(row)
                .into_iter()
                .for_each(|span| line.prefetch(span));
        }
    }

    /// A row that [`Team::rows`] has handed out.
    pub fn at(&self, row: Row) -> Held {
        let stage = if self.constant { 0 } else { row.stage };
        Held {
            line: self.source.line(row),
            on_chip: self.on_chip,
            first_slot: self.first_slot + stage * self.source.format().slots() * self.plane_bytes,
            plane_bytes: self.plane_bytes,
        }
    }
}

impl Stash<Line> {
    /// Room for a vector that is fetched with the first row and kept.
    pub fn kept(team: &Team, source: Line) -> Self {
        let on_chip = team.layout.on_chip;
        let (first_slot, plane_bytes) = team.allocate(u32::from(on_chip) * source.format().slots());
        Self {
            on_chip,
            first_slot,
            plane_bytes,
            ..Self::through_cache(source)
        }
    }

    /// No room at all, for a vector that a thread reads once.
    pub fn through_cache(source: Line) -> Self {
        let eviction = Eviction::Normal;
        Self {
            source,
            on_chip: false,
            constant: true,
            eviction,
            first_slot: 0,
            plane_bytes: 0,
        }
    }
}

/// A row, wherever its stash keeps it.
#[derive(Clone, Copy)]
pub struct Held {
    line: Line,
    on_chip: bool,
    first_slot: u32,
    plane_bytes: u32,
}

impl Held {
    pub fn is_present(&self) -> bool {
        self.line.is_present()
    }

    /// Lanes outside the row are 0, and so is an absent operand.
    pub fn read<T: Float>(&self, span: Span<T>) -> Vector<T> {
        // SAFETY: the slots are this thread's.
        let packet = |index: usize| unsafe { shared::load(self.slots(span)[index]) };
        let values = match self.line.format().is_wide::<T>() {
            _ if !self.on_chip || !self.is_present() => self.line.load(span),
            true => Vector::unpack_wide(packet),
            false => Vector::unpack(packet(0)),
        };
        span.masked(values, 0.0)
    }

    fn slots<T>(&self, span: Span<T>) -> [u32; 2] {
        let first = self.first_slot + span.slot_offset;
        [first, first + self.plane_bytes]
    }
}
