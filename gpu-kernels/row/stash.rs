//! Keeps rows on chip, so that device memory is read once however many passes a kernel makes.
//!
//! Each thread has slots of its own in shared memory, so no barrier guards them. They serve as
//! registers that a loop can index, and that fill in the background.

use super::{
    Line, Row, Scalars, Source, Span, Spans, Team, fringe::Loaded, layout::SLOT_STEP,
    span::FRINGE_LANES,
};
use crate::{
    device::{Packet, Route, copy, shared},
    element::Float,
    vector::Vector,
};

pub struct Stash<S> {
    source: S,
    on_chip: bool,
    /// Whether the source is the same for every row, so that one fetch is enough.
    constant: bool,
    first_slot: u32,
    /// Of one thread in one row.
    spans: u32,
    loaded: Loaded,
}

impl<S: Source> Stash<S> {
    /// Room for a row in each of the team's stages.
    pub fn new(team: &Team, source: S) -> Self {
        Self::with_room(team, source, team.layout.stages, false)
    }

    fn with_room(team: &Team, source: S, rows: u32, constant: bool) -> Self {
        let on_chip = team.layout.on_chip;
        let spans = team.layout.framing.with_fringe(team.layout.steps);
        let first_slot = team.allocate(u32::from(on_chip) * rows * spans * source.format().slots());
        Self {
            source,
            on_chip,
            constant,
            first_slot,
            spans,
            loaded: match team.layout.unrolling.rows {
                true => Loaded::InRegisters(Default::default()),
                false => Loaded::InSlot,
            },
        }
    }

    /// Starts to bring a row on chip. Call it from the `fetch` of [`Team::for_each_row`].
    pub fn fetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        if self.on_chip && self.source.is_present() && (row.is_first || !self.constant) {
            let held = self.at(row);
            let route = if self.constant {
                Route::ThroughL1
            } else {
                Route::PastL1
            };
            // SAFETY: the slots are this thread's, and the team waits before they are read.
            let fetch = |line: Line, span| unsafe { line.fetch(span, held.slots(span), route) };
            let spans = if self.constant {
                spans.recomputed()
            } else {
                spans
            };
            let spans = spans.of(row);
            held.line.with_alignment(spans, |line| {
                spans.for_each_packed(|_| (), |span, ()| fetch(line, span))
            });
            if let Some(span) = spans.fringe() {
                // SAFETY: as above.
                unsafe {
                    held.line
                        .fetch_fringe(span, held.slots(span)[0], &self.loaded)
                }
            }
        }
    }

    /// Asks for a row to be brought into L2. Call it from the `prefetch` of [`Team::start`].
    /// A vector is asked for by one team only, since L2 serves them all.
    pub fn prefetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        if self.source.is_present() && (row.index == 0 || !self.constant) {
            let line = self.source.line(row);
            spans.of(row).for_each(|span| line.prefetch(span));
        }
    }

    /// A row that [`Team::for_each_row`] has handed out.
    pub fn at(&self, row: Row) -> Held {
        let stage = if self.constant { 0 } else { row.stage };
        let plane_bytes = u32::from(self.on_chip) * self.spans * SLOT_STEP;
        Held {
            line: self.source.line(row),
            on_chip: self.on_chip,
            first_slot: self.first_slot + stage * self.source.format().slots() * plane_bytes,
            plane_bytes,
            loaded: self.loaded.bits(),
        }
    }
}

impl Stash<Line> {
    /// Room for a vector that is fetched with the first row and kept.
    pub fn kept(team: &Team, source: Line) -> Self {
        Self::with_room(team, source, 1, true)
    }

    /// No room at all, for a vector that a thread reads once.
    pub fn through_cache(source: Line) -> Self {
        Self {
            source,
            on_chip: false,
            constant: true,
            first_slot: 0,
            spans: 0,
            loaded: Loaded::InSlot,
        }
    }
}

/// A row, wherever its stash keeps it.
#[derive(Clone, Copy)]
pub struct Held {
    line: Line,
    on_chip: bool,
    pub(super) first_slot: u32,
    /// From a span's first slot to its second, if it is wide.
    plane_bytes: u32,
    loaded: [u32; FRINGE_LANES],
}

impl Held {
    pub fn is_present(&self) -> bool {
        self.line.is_present()
    }

    /// Lanes outside the row are 0, and so is an absent operand.
    pub fn read<T: Float>(&self, span: Span<T>) -> Vector<T> {
        if !self.is_present() {
            Vector::splat(0.0)
        } else if !self.on_chip {
            self.line.load(span)
        } else {
            // SAFETY: the slots are this thread's, and the team has waited for them.
            unsafe {
                match self.slots(span) {
                    [slot, _] if span.is_scattered() => {
                        self.line.fetched_fringe(span, slot, self.loaded)
                    }
                    slots if self.line.format().is_wide::<T>() => {
                        Vector::unpack_wide(|index| shared::load(slots[index]))
                    }
                    [slot, _] => Vector::unpack(shared::load(slot)),
                }
            }
        }
    }

    /// Puts other bytes in the place of a span that is on chip and is not needed again.
    pub fn replace<T>(&self, span: Span<T>, bytes: Packet) {
        assert!(self.on_chip);
        // SAFETY: the slot is this thread's.
        unsafe { shared::store(self.slots(span)[0], bytes) }
    }

    fn slots<T>(&self, span: Span<T>) -> [u32; 2] {
        let first = self.first_slot + span.slot_offset;
        [first, first + self.plane_bytes]
    }
}

/// The same for one value a row. An ordinary load would queue behind the copies of later rows, and
/// the thread would wait for all of them.
pub struct ScalarStash {
    source: Scalars,
    first_slot: u32,
}

impl ScalarStash {
    pub fn new(team: &Team, source: Scalars) -> Self {
        let first_slot = team.allocate(u32::from(source.is_present()) * team.layout.stages);
        Self { source, first_slot }
    }

    pub fn prefetch(&self, row: Row) {
        self.source.prefetch(row);
    }

    pub fn fetch(&self, row: Row) {
        if let Some(address) = self.source.address_of(row) {
            // SAFETY: the slot is this thread's, and the row has a value.
            unsafe { copy::start_word(self.slot(row), address, true) }
        }
    }

    /// 0 if there is no such value.
    pub fn get(&self, row: Row) -> f32 {
        self.source.address_of(row).map_or(0.0, |_| {
            // SAFETY: the slot is this thread's.
            f32::from_bits(unsafe { shared::load_word(self.slot(row)) })
        })
    }

    fn slot(&self, row: Row) -> u32 {
        self.first_slot + row.stage * SLOT_STEP
    }
}
