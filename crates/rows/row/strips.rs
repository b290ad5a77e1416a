//! Sums down the columns, such as the gradient of a weight.
//!
//! A block takes a *strip* of columns, and several of its rows at a time. Every sum has one owner and
//! a fixed order, so there are no atomics and every run gives the same bits.

use super::{Domain, Format, Partials, PerColumn, Row, Slabs, Source, Span, totals::Totals};
use crate::{Float, Specialiser, Vector};
use core::{array, convert::identity};
use rowfuse_device::{grid, thread};

/// How the blocks of a launch share out the columns.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Strips {
    pub(super) domain: Domain,
    aligned: bool,
    across: u32,
    blocks: u32,
}

impl Strips {
    /// The rows that a thread asks for before it waits for the first.
    pub const ROWS_IN_FLIGHT: u32 = 4;
    /// The columns that a thread takes in partial sums that are not aligned. It has more rows in flight.
    pub const PARTIAL_LANES: usize = 2;
    /// The columns that a thread takes in rows that are not aligned. Each is a load of its own.
    pub const SCATTERED_LANES: usize = 4;

    /// A strip has `across` spans, and so threads on one of its rows. The last `blocks` of the grid
    /// take them, and loop if there are more.
    ///
    /// # Safety
    /// `across` is a power of two that divides the block's threads, and those blocks have
    /// [`Self::shared_bytes`]. With `aligned`, every view is as `Framing::Aligned` says.
    pub unsafe fn new(domain: Domain, aligned: bool, across: u32, blocks: u32) -> Self {
        Self {
            domain,
            aligned,
            across,
            blocks,
        }
    }

    /// What a block of this many threads needs.
    pub const fn shared_bytes(threads: u32) -> u32 {
        Totals::bytes_alone(threads)
    }

    /// Whether this block is one of those that sum.
    pub fn has_this_block(&self) -> bool {
        thread::block_idx_x() >= thread::grid_dim_x() - self.blocks
    }

    /// Stores the sums of `terms` over all rows. It is all that such a block does.
    #[inline(always)]
    pub fn sum_rows<T: Float, const N: usize>(
        &self,
        outputs: [PerColumn; N],
        terms: impl Fn(Row, Span<T>) -> [Vector<T>; N],
    ) {
        let (totals, columns) = (Totals::alone(self.across), self.domain.columns_of::<T>());
        #[allow(
            clippy::redundant_closure,
            reason = "the call of a borrowed closure may not be inlined"
        )]
        let sum = identity(
            #[inline(always)]
            |span| {
                self.sum_down(
                    &totals,
                    span,
                    Self::ROWS_IN_FLIGHT,
                    outputs,
                    #[inline(always)]
                    |row, span| terms(row, span),
                )
            },
        );
        let lanes = if self.aligned {
            T::LANES
        } else {
            Self::SCATTERED_LANES
        } as u32;
        let mut strip = thread::block_idx_x() + self.blocks - thread::grid_dim_x();
        grid::launch_dependents();
        grid::wait_for_producers();

        while strip * self.across * lanes < columns {
            let column = ((strip * self.across + totals.place_in_team()) * lanes) as i32;
            match self.aligned {
                true => sum(Span::packed(column, columns)),
                false => sum(Span::scattered(column, columns, Self::SCATTERED_LANES, 1)),
            }
            strip += self.blocks;
        }
    }

    /// Adds up what the clusters of an earlier kernel left. A block takes one of the two sums, to stay
    /// small enough to share a multiprocessor with the kernel before it and the one after it.
    pub fn sum_partials<T: Float>(&self, partials: [Partials; 2], outputs: [PerColumn; 2]) {
        let totals = Totals::alone(self.across);
        let lanes = if self.aligned {
            T::LANES
        } else {
            Self::PARTIAL_LANES
        } as u32;
        let (columns, width) = (self.domain.columns_of::<T>(), lanes * self.across);
        let strips = columns.saturating_add(width - 1) >> width.trailing_zeros();
        grid::launch_dependents();
        grid::wait_for_producers();

        let mut job = thread::block_idx_x();
        let of_first = u32::from(outputs[0].is_present()) * strips;
        while job < of_first + u32::from(outputs[1].is_present()) * strips {
            let (strip, partials, output) = match job.checked_sub(of_first) {
                None => (job, partials[0], outputs[0]),
                Some(strip) => (strip, partials[1], outputs[1]),
            };
            let terms = |row, span| [partials.0.stored_as(Format::Wide).line(row).load(span)];
            let (left, place) = (strip * width, totals.place_in_team());
            // The multiprocessors are often a few over a power of two, and one more row saves a round.
            let in_flight = Self::ROWS_IN_FLIGHT * 8 / lanes + 1;
            let sum = |span| self.sum_down::<T, 1>(&totals, span, in_flight, [output], terms);
            match self.aligned {
                true => sum(Span::packed((left + place * lanes) as i32, columns)),
                // Neighbouring threads take neighbouring columns, so that a warp's loads coalesce.
                false => sum(Span::scattered(
                    (left + place) as i32,
                    columns,
                    Self::PARTIAL_LANES,
                    self.across,
                )),
            }
            job += self.blocks;
        }
    }

    /// Every thread of the block calls this, and those at one place in their teams with one span.
    #[inline(always)]
    fn sum_down<T: Float, const N: usize>(
        &self,
        totals: &Totals,
        span: Span<T>,
        in_flight: u32,
        outputs: [PerColumn; N],
        terms: impl Fn(Row, Span<T>) -> [Vector<T>; N],
    ) {
        let own = self.sum_own_rows(
            totals,
            in_flight,
            #[inline(always)]
            |row| terms(row, span),
        );
        for index in 0..N {
            if outputs[index].is_present()
                && let Some(total) = totals.merge_quickly(span.masked(own[index], 0.0))
            {
                outputs[index].line().store(span, total);
            }
        }
    }

    #[inline(always)]
    fn sum_own_rows<T: Float, const N: usize>(
        &self,
        totals: &Totals,
        in_flight: u32,
        terms: impl Fn(Row) -> [Vector<T>; N],
    ) -> [Vector<T>; N] {
        let (mut sums, rows) = ([Vector::splat(0.0); N], self.domain.rows());
        let mut index = totals.team;
        while index < rows {
            for _ in 0..in_flight {
                // Reading the last row again, where a branch would skip it, lets the loads overlap.
                let terms = terms(self.domain.row(index.min(rows - 1)));
                let counted =
                    |term: Vector<T>| term.map(|term| if index < rows { term } else { 0.0 });
                sums = array::from_fn(|output| sums[output] + counted(terms[output]));
                index += totals.teams;
            }
        }
        sums
    }
}

impl Specialiser {
    /// The entry takes the strips to be aligned or not, and in one slab if it says so.
    #[inline(always)]
    pub fn strips(&mut self, strips: &mut Strips, aligned: Option<bool>, one_slab: bool) {
        self.domain(&mut strips.domain);
        self.fix_some(&mut strips.aligned, aligned);
        self.fix_some(
            &mut strips.domain.shape.slabs,
            one_slab.then_some(Slabs::ONE),
        );
    }
}
