//! Keeps rows on chip, so that device memory is read once however many passes a kernel makes.
//!
//! Each thread has slots of its own in shared memory, so no barrier guards them. They serve as
//! registers that a loop can index, and that fill in the background. For the fringe and for scalars
//! a slot is only a word or two, and a warp packs those together.

use super::{
    Format, Line, Row, Scalars, Source, Span, Spans, Team,
    tiling::{SLOT_STEP, closing_up},
};
use crate::{element::Float, vector::Vector};
use rowfuse_device::{
    Packet, WARP_SIZE,
    copy::{self, Route},
    shared, thread, warp,
};

/// What a [`Stash`] holds.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Room {
    /// A row in each of the team's stages.
    Staged,
    /// The same, for rows that neighbouring teams read too.
    Repeated,
    /// The team's first row, which serves for all.
    Kept,
    /// Nothing: each read goes to the cache.
    None,
}

/// Room in shared memory for the rows of one input.
pub struct Stash<S> {
    source: S,
    on_chip: bool,
    /// Whether the source is the same for every row, so that one fetch is enough.
    constant: bool,
    /// Whether other teams want the same rows, and so they pass through L1.
    is_shared: bool,
    first_slot: u32,
    /// Of one thread in one row.
    spans: u32,
}

impl<S: Source> Stash<S> {
    /// Room for a row in each of the team's stages.
    pub fn new(team: &Team, source: S) -> Self {
        Self::with_room(team, source, Room::Staged)
    }

    /// Room for a vector that is fetched with the first row and kept.
    pub fn kept(team: &Team, source: S) -> Self {
        Self::with_room(team, source, Room::Kept)
    }

    /// No room at all, for a vector that a thread reads once.
    pub fn through_cache(source: S) -> Self {
        Self {
            source,
            on_chip: false,
            constant: true,
            is_shared: true,
            first_slot: 0,
            spans: 0,
        }
    }

    pub fn with_room(team: &Team, source: S, room: Room) -> Self {
        let on_chip = team.tiling.plan.on_chip && room != Room::None;
        let constant = matches!(room, Room::Kept | Room::None);
        let spans = team.tiling.plan.framing.with_fringe(team.tiling.plan.steps);
        let slots = u32::from(on_chip) * spans * source.format().slots();
        let first_slot = if constant {
            team.allocate_kept(slots)
        } else {
            team.allocate_staged(slots)
        };
        Self {
            source,
            on_chip,
            constant,
            is_shared: room != Room::Staged,
            first_slot,
            spans,
        }
    }

    /// Starts to bring a row on chip. Call it from the `fetch` of [`Team::for_each_row`].
    pub fn fetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        if self.on_chip && self.source.is_present() && (row.is_first || !self.constant) {
            let held = self.at(row);
            let route = if self.is_shared {
                Route::ThroughL1
            } else {
                Route::PastL1
            };
            let spans = if self.constant {
                spans.recomputed()
            } else {
                spans
            };
            let spans = spans.of(row);
            // SAFETY: the slots are this thread's, and the team waits before they are read.
            unsafe {
                held.line.fetch(spans, |span| held.slots(span), route);
                if let Some(span) = spans.fringe() {
                    held.line.fetch_fringe(span, held.slots(span)[0]);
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
        let stage_offset = if self.constant { 0 } else { row.stage_offset };
        let plane_bytes = u32::from(self.on_chip) * self.spans * SLOT_STEP;
        Held {
            line: self.source.line(row),
            on_chip: self.on_chip,
            first_slot: self.first_slot + stage_offset,
            plane_bytes,
        }
    }
}

/// A row, wherever its stash keeps it.
#[derive(Clone, Copy)]
pub struct Held {
    line: Line,
    pub(super) on_chip: bool,
    pub(super) first_slot: u32,
    /// From a span's first slot to its second, if it is wide.
    plane_bytes: u32,
}

impl Held {
    pub fn is_present(&self) -> bool {
        self.line.is_present()
    }

    /// If not, every read goes to device memory.
    pub fn is_on_chip(&self) -> bool {
        self.on_chip
    }

    /// Lanes outside the row are 0, and so is an absent operand.
    pub fn read<T: Float>(&self, span: Span<T>) -> Vector<T> {
        if !self.is_present() {
            Vector::splat(0.0)
        } else if !self.on_chip || span.is_single() {
            self.line.load(span)
        } else {
            // SAFETY: the slots are this thread's, and the team has waited for them.
            unsafe {
                match self.slots(span) {
                    [slot, _] if span.is_scattered() => self.line.fetched_fringe(span, slot),
                    slots if self.line.format().is_wide::<T>() => {
                        Vector::unpack_wide(|index| shared::load(slots[index]))
                    }
                    [slot, _] => Vector::unpack(shared::load(slot)),
                }
            }
        }
    }

    /// Starts to [`read`](Self::read). Until it is opened, a span of 16-bit elements takes half as many
    /// registers, so a thread can have more on their way.
    pub fn take<T: Float>(&self, span: Span<T>) -> Taken<T> {
        if self.line.format() != Format::Native || span.is_scattered() {
            Taken::Open(self.read(span))
        } else if self.on_chip {
            // SAFETY: the slot is this thread's, and the team has waited for it.
            Taken::Packed(unsafe { shared::load(self.slots(span)[0]) })
        } else {
            Taken::Packed(self.line.run::<T, T>(span, 0).load())
        }
    }

    /// Puts other bytes in the place of a span that is on chip and is not needed again.
    pub fn replace<T: Float>(&self, span: Span<T>, bytes: Packet) {
        assert!(self.on_chip && self.is_present() && !span.is_scattered());
        // SAFETY: the slot is this thread's.
        unsafe { shared::store(self.slots(span)[0], bytes) }
    }

    fn slots<T>(&self, span: Span<T>) -> [u32; 2] {
        let first = self.first_slot.wrapping_add(span.slot_offset);
        [first, first + self.plane_bytes]
    }
}

/// What [`Held::take`] gives.
#[derive(Clone, Copy)]
pub enum Taken<T> {
    Packed(Packet),
    Open(Vector<T>),
}

impl<T: Float> Taken<T> {
    pub fn open(self) -> Vector<T> {
        match self {
            Self::Packed(packet) => Vector::unpack(packet),
            Self::Open(values) => values,
        }
    }
}

/// The same for one value a row. An ordinary load would queue behind the copies of later rows, and
/// the thread would wait for all of them.
///
/// Only a team's first thread in each warp copies it. Copies from one address are served one by one.
pub struct ScalarStash {
    source: Scalars,
    on_chip: bool,
    first_slot: u32,
    /// From that thread's lane to this one's.
    distance: u32,
}

impl ScalarStash {
    pub fn new(team: &Team, source: Scalars) -> Self {
        Self {
            source,
            on_chip: team.tiling.plan.on_chip,
            first_slot: team.allocate_staged(source.is_present().into()) - closing_up(1),
            distance: thread::thread_idx_x() % WARP_SIZE,
        }
    }

    pub fn prefetch(&self, row: Row) {
        self.source.prefetch(row);
    }

    pub fn fetch(&self, row: Row) {
        if let Some(address) = self.own_address(row.only_if(self.on_chip)) {
            // SAFETY: the slot is this thread's, and the row has a value.
            unsafe { copy::start_word(self.first_slot + row.stage_offset, address, true) }
        }
    }

    /// 0 if there is no such value. The whole warp calls this.
    pub fn get(&self, row: Row) -> f32 {
        if !self.source.is_present() || !self.on_chip {
            return self.source.get(row).unwrap_or(0.0);
        }
        let own = self.own_address(row).map_or(0, |_| {
            // SAFETY: the slot is this thread's.
            unsafe { shared::load_word(self.first_slot + row.stage_offset) }
        });
        warp::warp_shuffle_xor(f32::from_bits(own), self.distance)
    }

    fn own_address(&self, row: Row) -> Option<u64> {
        self.source.address_of(row.only_if(self.distance == 0))
    }
}
