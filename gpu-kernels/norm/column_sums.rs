//! The gradients of the weight and the bias, which are sums down the columns.
//!
//! A block takes a strip of columns, and several of its rows at a time. Every sum has one owner and
//! a fixed order, so there are no atomics and every run gives the same bits.

use super::{Statistics, backward::Saved};
use crate::{
    device::{grid, thread},
    element::Float,
    row::{Format, Row, Rows, Shape, Source, Span, Totals},
    vector::Vector,
};
use core::array;

/// The rows that a thread asks for before it waits for the first.
pub const ROWS_IN_FLIGHT: u32 = 4;
/// The columns that a thread takes in rows of x that are not aligned. Each is a load of its own.
pub const SCATTERED_LANES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Sums {
    pub shape: Shape,
    /// As `Framing::Aligned`.
    pub aligned: bool,
    /// The spans in a strip, and so the threads on one of its rows. A power of two that divides
    /// the block's threads.
    pub across: u32,
    /// The blocks that share the strips. They are the last of the grid.
    pub blocks: u32,
    pub dweight: Rows,
    pub dbias: Rows,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct FromShares {
    pub sums: Sums,
    pub dweight_shares: Rows,
    pub dbias_shares: Rows,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct FromRows {
    pub sums: Sums,
    pub saved: Saved,
}

/// Adds up what the backward's clusters left. A block takes one of the two sums, to stay small
/// enough to share a multiprocessor with the backward before it and the one after it.
pub fn from_shares<T: Float>(args: &FromShares) {
    let FromShares { sums, .. } = args;
    let (totals, lanes) = (Totals::alone(sums.across), T::LANES as u32);
    let strips = sums.shape.columns.saturating_add(lanes * sums.across - 1)
        >> (lanes * sums.across).trailing_zeros();
    grid::launch_dependents();
    grid::wait_for_producers();

    let mut job = thread::block_idx_x();
    let of_dweight = u32::from(sums.dweight.is_present()) * strips;
    while job < of_dweight + u32::from(sums.dbias.is_present()) * strips {
        let (strip, shares, output) = match job.checked_sub(of_dweight) {
            None => (job, args.dweight_shares, sums.dweight),
            Some(strip) => (strip, args.dbias_shares, sums.dbias),
        };
        let terms = |row, span| [shares.stored_as(Format::Wide).line(row).load(span)];
        let (left, place) = (strip * sums.across * lanes, totals.place_in_team());
        let sum = |span| sum_down::<T, 1>(&sums.shape, &totals, span, [output], terms);
        match sums.aligned {
            true => sum(Span::packed(
                (left + place * lanes) as i32,
                sums.shape.columns,
            )),
            // Neighbouring threads take neighbouring columns, so that a warp's loads coalesce.
            false => sum(Span::scattered(
                (left + place) as i32,
                sums.shape.columns,
                T::LANES,
                sums.across,
            )),
        }
        job += sums.blocks;
    }
}

/// Reads x and dy for itself. This is for rows too wide for the backward to keep sums on chip, or
/// so few that its shares would be as large as they are.
pub fn from_rows<T: Float>(FromRows { sums, saved }: &FromRows) {
    let (totals, columns) = (Totals::alone(sums.across), sums.shape.columns);
    let terms = |row, span| {
        let mean = saved.mean.get(row).unwrap_or(0.0);
        let rstd = saved.rstd.get(row).unwrap_or(0.0);
        let (x, dy) = (saved.x.line(row).load(span), saved.dy.line(row).load(span));
        let normalized = Statistics { mean, rstd }.normalize(x);
        [dy * saved.rounding.before_weight(normalized), dy]
    };
    let sum = |span| {
        sum_down::<T, 2>(
            &sums.shape,
            &totals,
            span,
            [sums.dweight, sums.dbias],
            terms,
        )
    };
    let lanes = if sums.aligned {
        T::LANES
    } else {
        SCATTERED_LANES
    } as u32;
    let mut strip = thread::block_idx_x() + sums.blocks - thread::grid_dim_x();
    grid::launch_dependents();
    grid::wait_for_producers();

    while strip * sums.across * lanes < columns {
        let column = ((strip * sums.across + totals.place_in_team()) * lanes) as i32;
        match sums.aligned {
            true => sum(Span::packed(column, columns)),
            false => sum(Span::scattered(column, columns, SCATTERED_LANES, 1)),
        }
        strip += sums.blocks;
    }
}

impl Sums {
    /// This block's place among those that sum, if it is one of them.
    pub(super) fn own_block(&self) -> Option<u32> {
        thread::block_idx_x().checked_sub(thread::grid_dim_x() - self.blocks)
    }
}

/// Every thread of the block calls this, and those at one place in their teams with one span.
#[inline(always)]
fn sum_down<T: Float, const N: usize>(
    shape: &Shape,
    totals: &Totals,
    span: Span<T>,
    outputs: [Rows; N],
    terms: impl Fn(Row, Span<T>) -> [Vector<T>; N],
) {
    let own = sum_own_rows(shape, totals, |row| terms(row, span));
    for index in 0..N {
        if outputs[index].is_present()
            && let Some([total]) = totals.merge([span.masked(own[index], 0.0)])
        {
            outputs[index].vector().store(span, total);
        }
    }
}

fn sum_own_rows<T: Float, const N: usize>(
    shape: &Shape,
    totals: &Totals,
    terms: impl Fn(Row) -> [Vector<T>; N],
) -> [Vector<T>; N] {
    let mut sums = [Vector::splat(0.0); N];
    let mut index = totals.team;
    while index < shape.rows {
        for _ in 0..ROWS_IN_FLIGHT {
            // Reading the last row again, where a branch would skip it, lets the loads overlap.
            let terms = terms(shape.row(index.min(shape.rows - 1)));
            let counted =
                |term: Vector<T>| term.map(|term| if index < shape.rows { term } else { 0.0 });
            sums = array::from_fn(|output| sums[output] + counted(terms[output]));
            index += totals.teams;
        }
    }
    sums
}
