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
/// The columns that a thread takes in rows that are not aligned, where each is a load of its own.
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

/// Adds up what the backward's clusters left. It takes one sum at a time, to stay small enough to
/// share a multiprocessor with the backward before it and the one after it.
pub fn from_shares<T: Float>(args: &FromShares) {
    grid::launch_dependents();
    grid::wait_for_producers();
    add_up::<T>(args.sums, args.dweight_shares, args.sums.dweight);
    add_up::<T>(args.sums, args.dbias_shares, args.sums.dbias);
}

fn add_up<T: Float>(sums: Sums, shares: Rows, output: Rows) {
    if output.is_present() {
        let terms = move |row, span| [shares.stored_as(Format::Wide).line(row).load(span)];
        sum_columns::<T, 1>(&sums, [output], terms);
    }
}

/// Reads x and dy for itself. This is for rows too wide for the backward to keep sums on chip, or
/// so few that its shares would be as large as they are.
pub fn from_rows<T: Float>(FromRows { sums, saved }: &FromRows) {
    grid::launch_dependents();
    grid::wait_for_producers();
    sum_columns::<T, 2>(sums, [sums.dweight, sums.dbias], |row, span| {
        let mean = saved.mean.get(row).unwrap_or(0.0);
        let rstd = saved.rstd.get(row).unwrap_or(0.0);
        let (x, dy) = (saved.x.line(row).load(span), saved.dy.line(row).load(span));
        let normalized = Statistics { mean, rstd }.normalize(x);
        [dy * saved.rounding.before_weight(normalized), dy]
    });
}

impl Sums {
    /// This block's place among those that sum, if it is one of them.
    pub(super) fn own_block(&self) -> Option<u32> {
        thread::block_idx_x().checked_sub(thread::grid_dim_x() - self.blocks)
    }
}

fn sum_columns<T: Float, const N: usize>(
    sums: &Sums,
    outputs: [Rows; N],
    terms: impl Fn(Row, Span<T>) -> [Vector<T>; N],
) {
    let totals = Totals::alone(sums.across);
    let lanes = if sums.aligned {
        T::LANES
    } else {
        SCATTERED_LANES
    } as u32;
    let columns = sums.shape.columns;
    let mut strip = thread::block_idx_x() + sums.blocks - thread::grid_dim_x();
    while strip * sums.across * lanes < columns {
        let (left, place) = (strip * sums.across * lanes, totals.place_in_team());
        let sum_down = |span: Span<T>| {
            let own = sum_own_rows(&sums.shape, &totals, |row| terms(row, span));
            for index in 0..N {
                if outputs[index].is_present()
                    && let Some([total]) = totals.merge([span.masked(own[index], 0.0)])
                {
                    outputs[index].vector().store(span, total);
                }
            }
        };
        if sums.aligned {
            sum_down(Span::packed((left + place * lanes) as i32, columns, true));
        } else {
            // Neighbouring threads take neighbouring columns, so that a warp's loads coalesce.
            sum_down(Span::scattered(
                (left + place) as i32,
                columns,
                SCATTERED_LANES,
                sums.across,
            ));
        }
        strip += sums.blocks;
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
