//! Columns that have a partner in their row, as in a rotation.
//!
//! Where the pairs are made of whole spans, a thread takes a span and its partner's, and has both on
//! chip. Otherwise it has its usual spans, and loads each lane's partner by itself.

use super::{
    Format, Held, Line, Nested, Room, Row, Source, Span, Spans, Stash, Team, Tiling,
    tiling::SLOT_STEP,
};
use crate::{Float, Precision, Specialiser, Vector};
use core::hint::select_unpredictable;
use rowfuse_device::{cluster, hint::unhoisted, thread};

/// Pairs up the first columns of a row: `i` with `i + width / 2`, or neighbours if it is interleaved.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pairing {
    width: u32,
    columns: u32,
    interleaved: bool,
    in_spans: bool,
    /// Whether every column has a partner.
    is_full: bool,
}

impl Pairing {
    /// # Safety
    /// `width` is even, and no more than the columns of `tiling`, which is the kernel's. Its spans start
    /// at column 0.
    pub unsafe fn new(width: u32, interleaved: bool, tiling: &Tiling) -> Self {
        let (plan, columns) = (&tiling.plan, tiling.plan.shape.columns);
        let lanes = if tiling.precision == Precision::F32 {
            4
        } else {
            8
        };
        Self {
            width,
            columns,
            interleaved,
            is_full: width == columns,
            in_spans: plan.on_chip
                && plan.steps == 2
                && Self::suits_spans(width, interleaved, columns, lanes),
        }
    }

    /// Whether a thread with two spans would have all its partners.
    pub fn suits_spans(width: u32, interleaved: bool, columns: u32, lanes: u32) -> bool {
        let unit = if interleaved { lanes } else { 2 * lanes };
        width.is_multiple_of(unit) && columns.is_multiple_of(lanes)
    }

    /// This thread's spans. Those of the columns that have no partner are neighbours.
    pub fn spans<T: Float>(&self, team: &Team, leader: Line) -> Spans<T> {
        let mut spans = team.spans::<T>(leader);
        if self.in_spans && !self.interleaved {
            let place = cluster::rank() * thread::block_dim_x() + thread::thread_idx_x();
            let (column, half) = (place * T::LANES as u32, self.width / 2);
            let (column, step) = match column < half {
                true => (column, half),
                false => (2 * column, T::LANES as u32),
            };
            (spans.first.column, spans.column_step) = (column as i32, step as i32);
        }
        spans
    }

    /// Visits each span with its `value`, and that of its partners.
    #[allow(
        clippy::redundant_closure,
        reason = "the call of a borrowed closure may not be inlined"
    )]
    #[inline(always)]
    pub fn for_each<T: Float>(
        &self,
        spans: Spans<T>,
        value: impl Fn(Span<T>) -> Vector<T>,
        visit: impl Fn(Span<T>, Vector<T>, Vector<T>),
    ) {
        if !self.in_spans {
            return spans.for_each(
                #[inline(always)]
                |span| {
                    visit(
                        span,
                        value(span),
                        self.partners(
                            span,
                            #[inline(always)]
                            |single| value(single),
                        ),
                    )
                },
            );
        }
        let spans = [spans.nth(0), spans.nth(1)];
        let values = [value(spans[0]), value(spans[1])];
        for side in 0..2 {
            let partners = match self.interleaved {
                true => swapped(values[side]),
                false => values[1 - side],
            };
            visit(spans[side], values[side], partners);
        }
    }

    /// What `value` gives for each lane's partner. It is anything in a lane that has none.
    #[inline(always)]
    pub fn partners<T: Float>(
        &self,
        span: Span<T>,
        value: impl Fn(Span<T>) -> Vector<T>,
    ) -> Vector<T> {
        let half = self.width / 2;
        if self.in_spans && !span.is_scattered() {
            let distance = if span.slot_offset == 0 {
                half
            } else {
                half.wrapping_neg()
            };
            return match self.interleaved {
                true => swapped(value(span)),
                false => value(Span {
                    column: span.column.wrapping_add(distance as i32),
                    row_exists: span.row_exists && (span.column as u32) < self.width,
                    slot_offset: SLOT_STEP - span.slot_offset,
                    ..span
                }),
            };
        }
        // One copy of `value` serves all lanes, so they pass through the vector as through a queue.
        let mut found = Vector::splat(0.0);
        let mut lane = 0;
        while lane < T::LANES {
            let column = span.column_of(lane);
            let partner = match self.interleaved {
                true => column ^ 1,
                false if column < half => column + half,
                false => column.wrapping_sub(half),
            };
            let single = Span {
                row_exists: span.counts(lane) && column < self.width,
                ..Span::scattered(partner as i32, self.columns, 1, 0)
            };
            let next = value(single).lane(0);
            found = Vector::from_fn(|at| {
                if at + 1 < T::LANES {
                    found.lane(at + 1)
                } else {
                    next
                }
            });
            lane = unhoisted(lane as u32 + 1) as usize;
        }
        found
    }

    /// Takes each lane from `first` or `second` by its place in its pair, or from `alone` if it has none.
    #[inline(always)]
    pub fn choose<T: Float>(
        &self,
        span: Span<T>,
        [first, second, alone]: [Vector<T>; 3],
    ) -> Vector<T> {
        let is_whole = self.in_spans && !span.is_scattered();
        Vector::from_fn(|lane| {
            let column = span.column_of(if is_whole { 0 } else { lane });
            let is_first = match (self.interleaved, is_whole) {
                (true, true) => lane % 2 == 0,
                (true, false) => column.is_multiple_of(2),
                (false, true) => span.slot_offset == 0,
                (false, false) => column < self.width / 2,
            };
            let paired = select_unpredictable(is_first, first.lane(lane), second.lane(lane));
            select_unpredictable(
                self.is_full || column < self.width,
                paired,
                alone.lane(lane),
            )
        })
    }

    /// For spans that are not from [`Self::spans`].
    pub fn lane_by_lane(self) -> Self {
        Self {
            in_spans: false,
            ..self
        }
    }
}

fn swapped<T: Float>(values: Vector<T>) -> Vector<T> {
    Vector::from_fn(|lane| values.lane(lane ^ 1))
}

/// A value for each paired column, and a row for each slab of the domain, such as a token's cosines.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PairTable {
    rows: Nested,
    width: u32,
}

impl PairTable {
    /// # Safety
    /// `rows` is as [`Nested::new`] demands for `width` columns, which is that of the kernel's pairing.
    pub unsafe fn new(rows: Nested, width: u32) -> Self {
        Self { rows, width }
    }

    /// With no team, or where pairs are not whole spans, it is read from the cache.
    pub fn stash(self, team: Option<&Team>, pairing: Pairing) -> TableStash {
        let stash = match team.filter(|_| pairing.in_spans) {
            Some(team) => Stash::with_room(team, BySlab(self.rows), Room::Repeated),
            None => Stash::through_cache(BySlab(self.rows)),
        };
        TableStash {
            stash,
            width: self.width,
            in_spans: pairing.in_spans,
        }
    }
}

#[derive(Clone, Copy)]
struct BySlab(Nested);

impl Source for BySlab {
    fn format(&self) -> Format {
        self.0.format()
    }

    fn line(&self, row: Row) -> Line {
        self.0.pick(row, row.slab)
    }
}

/// A [`Stash`] that keeps to the paired columns.
pub struct TableStash {
    stash: Stash<BySlab>,
    width: u32,
    in_spans: bool,
}

impl TableStash {
    pub fn fetch<T: Float>(&self, mut spans: Spans<T>, row: Row) {
        (spans.first.width, spans.columns) = (self.width, self.width);
        self.stash.fetch(spans, row);
    }

    /// Columns that have no partner read as 0.
    #[inline(always)]
    pub fn read<T: Float>(&self, row: Row, span: Span<T>) -> Vector<T> {
        let held: Held = self.stash.at(row);
        held.read(match span.is_scattered() || self.in_spans {
            true => Span {
                width: self.width,
                ..span
            },
            false => Span {
                row_exists: span.is_whole(),
                ..Span::scattered(span.column, self.width, T::LANES, 1)
            },
        })
    }
}

impl Specialiser {
    /// The entry takes the pairs to be whole spans or not, and interleaved or not, where it says which.
    #[inline(always)]
    pub fn pairing(
        &mut self,
        pairing: &mut Pairing,
        in_spans: Option<bool>,
        interleaved: Option<bool>,
    ) {
        self.fix_some(&mut pairing.in_spans, in_spans);
        self.fix_some(&mut pairing.interleaved, interleaved);
    }

    /// The entry takes every column to have a partner, and the two tables to be laid out alike.
    #[inline(always)]
    pub fn full_pairing(&mut self, pairing: &mut Pairing, [one, other]: [&mut PairTable; 2]) {
        self.fix(&mut pairing.is_full, true);
        self.fix(&mut other.width, one.width);
        self.alike(&mut one.rows, &mut other.rows);
    }

    /// The entry takes the table to have this format, if it is given one.
    #[inline(always)]
    pub fn pair_table(&mut self, table: &mut PairTable, format: impl Into<Option<Format>>) {
        self.nested(&mut table.rows, format);
    }
}
