//! Adds up the sums that the teams of a block have taken down their columns.
//!
//! Teams that have the same spans add span to span. Ragged rows that lie side by side give their
//! teams different spans, which go through a table that has a place for each column.

use super::{Framing, Line, Row, Rows, Shape, Source, Span, Spans, Team, totals::Totals};
use crate::{element::Float, reduce::thread_in_block, vector::Vector};
use rowfuse_device::{WARP_SIZE, cluster, copy, shared, thread};

/// The teams' sums that a thread asks for before it adds the first.
const TEAMS_IN_FLIGHT: u32 = 8;
/// Of a multiprocessor.
const SCHEDULERS: u32 = 4;

/// A row of f32 for each cluster of a grid, where it leaves its sums down the columns.
/// [`Strips::sum_partials`](super::Strips::sum_partials) adds those rows up.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Partials(pub(super) Rows);

impl Partials {
    pub const ABSENT: Self = Self(Rows::ABSENT);

    /// # Safety
    /// `rows` is f32, and covers a row for each cluster. Row `i` is as aligned as row `i` of the leading
    /// operand. The kernel that writes it keeps its rows on chip, with two slots for each packed span
    /// and one more. The one that reads it has a domain of these rows, and an output only with it.
    pub unsafe fn new(rows: Rows) -> Self {
        Self(rows)
    }

    pub fn is_present(&self) -> bool {
        self.0.is_present()
    }
}

/// One thread's sums, for each of its spans.
pub struct OwnSums<T, const STEPS: usize> {
    pub packed: [Vector<T>; STEPS],
    pub fringe: Vector<T>,
}

impl Team {
    /// This thread's spans in all rows of `leader`, in a kernel that ends with
    /// [`Self::store_block_sums`].
    pub fn summing_spans<T: Float>(&self, leader: Rows) -> Spans<T> {
        if !self.adds_by_column() {
            return self.spans(leader.line(self.first_row_of_block()));
        }
        let mut spans = self.spans(leader.line(self.row(0)));
        if self.tiling.plan.framing == Framing::Shifted {
            spans.place = spans.place.wrapping_sub(WARP_SIZE * fringe_warp());
        }
        spans
    }

    /// Every thread of the block calls this after its last row, since it overwrites the stashes.
    pub fn store_block_sums<T: Float, const STEPS: usize>(
        &self,
        spans: Spans<T>,
        own: OwnSums<T, STEPS>,
        partials: Partials,
    ) {
        if !partials.is_present() {
            return;
        }
        let plan = &self.tiling.plan;
        let row = Shape::new(plan.clusters, plan.shape.columns).row(cluster::index());
        let output = partials.0.line(Row {
            exists: true,
            ..row
        });
        copy::wait(0);
        thread::sync_threads();
        match self.adds_by_column() {
            true => self.add_by_column(spans.recomputed(), own, output),
            false => self.add_by_span(spans.recomputed(), own, output),
        }
    }

    fn adds_by_column(&self) -> bool {
        self.tiling.plan.adds_by_column(thread::block_dim_y())
    }

    fn add_by_span<T: Float, const STEPS: usize>(
        &self,
        spans: Spans<T>,
        own: OwnSums<T, STEPS>,
        output: Line,
    ) {
        let totals = Totals::over_stashes(self);
        if let Some(sums) = totals.merge(own.packed) {
            let packed = spans.packed::<STEPS>();
            (0..STEPS).for_each(|step| output.store(packed[step], sums[step]));
        }
        if spans.is_ragged() {
            // The mask tells the compiler that most lanes need no register.
            let fringe = spans.fringe();
            let sum = fringe.map_or(Vector::splat(0.0), |span| span.masked(own.fringe, 0.0));
            if let (Some([sum]), Some(span)) = (totals.merge([sum]), fringe) {
                output.store(span, sum);
            }
        }
    }

    fn add_by_column<T: Float, const STEPS: usize>(
        &self,
        spans: Spans<T>,
        own: OwnSums<T, STEPS>,
        output: Line,
    ) {
        let table = Table {
            base: shared::base(),
            columns: self.tiling.plan.shape.columns,
        };
        let packed = spans.packed::<STEPS>();
        (0..STEPS).for_each(|step| table.put(packed[step], own.packed[step]));
        if let Some(span) = spans.fringe() {
            table.put(span, own.fringe);
        }
        thread::sync_threads();

        let mut column = thread_in_block();
        while column < table.columns {
            let span = Span::<T>::scattered(column as i32, table.columns, 1, 0);
            output.store(span, Vector::splat(table.total(column)));
            column += thread::block_dim_x() * thread::block_dim_y();
        }
    }
}

/// The warp of its team that takes the fringe. Warps go to the schedulers in turn, so with an even
/// number in a team, all first warps would crowd the same one or two.
fn fringe_warp() -> u32 {
    let warps = thread::block_dim_x().div_ceil(WARP_SIZE);
    let choices = (warps & warps.wrapping_neg()).min(SCHEDULERS);
    (thread::thread_idx_y() * choices / SCHEDULERS) & (choices - 1)
}

/// A row of f32 in shared memory for each team.
struct Table {
    base: u32,
    columns: u32,
}

impl Table {
    fn put<T: Float>(&self, span: Span<T>, sums: Vector<T>) {
        for lane in 0..T::LANES {
            if span.counts(lane) {
                let word = self.word(thread::thread_idx_y(), span.column_of(lane));
                // SAFETY: the table fits where the stashes were, and in a team a column has one owner.
                unsafe { shared::store_word(word, sums.lane(lane).to_bits()) }
            }
        }
    }

    /// In the order of the teams.
    fn total(&self, column: u32) -> f32 {
        // SAFETY: the teams have put every column before a barrier.
        let sum_of = |team| f32::from_bits(unsafe { shared::load_word(self.word(team, column)) });
        let (teams, mut team, mut total) = (thread::block_dim_y(), 0, 0.0);
        while team < teams {
            for _ in 0..TEAMS_IN_FLIGHT {
                let sum = sum_of(team.min(teams - 1));
                total += if team < teams { sum } else { 0.0 };
                team += 1;
            }
        }
        total
    }

    /// A gap after every 32 words spreads the spans of a warp over the banks.
    fn word(&self, team: u32, column: u32) -> u32 {
        let padded = |column| column + column / WARP_SIZE;
        self.base + 4 * (team * padded(self.columns) + padded(column))
    }
}
