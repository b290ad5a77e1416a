//! The gradients of the weight and the bias, which are sums down the columns.
//!
//! A block takes a strip of columns: its x runs along a row, and its y down the rows. Every sum has
//! one owner and a fixed order, so there are no atomics and every run gives the same bits.

use super::{Statistics, backward::Saved};
use crate::{
    device::{grid, thread},
    element::Float,
    row::{Row, Rows, Shape, Source, Span, Totals},
    vector::Vector,
};
use core::array;

/// The rows that a thread asks for before it waits for the first. Loads cannot overlap across the
/// branches that check alignment.
pub const fn rows_in_flight(aligned: bool) -> u32 {
    if aligned { 4 } else { 1 }
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Sums {
    pub shape: Shape,
    /// As `Framing::Aligned`.
    pub aligned: bool,
    pub dweight: Rows,
    pub dbias: Rows,
}

#[derive(Clone, Copy, PartialEq)]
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

/// Adds up what the backward's clusters left.
pub fn from_shares<T: Float>(args: &FromShares) {
    sum_columns::<T>(&args.sums, |row, span| {
        [args.dweight_shares, args.dbias_shares].map(|shares| shares.line(row).load(span))
    });
}

/// Reads x and dy for itself. This is for rows too wide for the backward to keep sums on chip, or
/// so few that its shares would be as large as they are.
pub fn from_rows<T: Float>(FromRows { sums, saved }: &FromRows) {
    sum_columns::<T>(sums, |row, span| {
        let [x, dy] = [saved.x, saved.dy].map(|rows| rows.line(row).load(span));
        let [mean, rstd] = [saved.mean, saved.rstd].map(|values| values.get(row).unwrap_or(0.0));
        let normalized = Statistics { mean, rstd }.normalize(x);
        [dy * saved.rounding.before_weight(normalized), dy]
    });
}

fn sum_columns<T: Float>(sums: &Sums, terms: impl Fn(Row, Span<T>) -> [Vector<T>; 2]) {
    grid::launch_dependents();
    grid::wait_for_producers();
    let totals = Totals::<1>::alone();
    let strip_columns = thread::block_dim_x() * T::LANES as u32;
    let mut strip = thread::block_idx_x() * strip_columns;
    while strip < sums.shape.columns {
        let column = strip + thread::thread_idx_x() * T::LANES as u32;
        let span = Span::new(column as i32, sums.shape.columns, sums.aligned);
        let own = sum_own_rows(sums, |row| terms(row, span));
        for (output, own) in [(sums.dweight, own[0]), (sums.dbias, own[1])] {
            if output.is_present()
                && let Some([total]) = totals.merge([own])
            {
                output.vector().store(span, total);
            }
        }
        strip += thread::grid_dim_x() * strip_columns;
    }
}

fn sum_own_rows<T: Float>(
    Sums { shape, aligned, .. }: &Sums,
    terms: impl Fn(Row) -> [Vector<T>; 2],
) -> [Vector<T>; 2] {
    let mut sums = [Vector::splat(0.0); 2];
    let (mut index, step) = (thread::thread_idx_y(), thread::block_dim_y());
    while index < shape.rows {
        for _ in 0..rows_in_flight(*aligned) {
            // Reading the last row again, where a branch would skip it, lets the loads overlap.
            let terms = terms(shape.row(index.min(shape.rows - 1)));
            if index < shape.rows {
                sums = array::from_fn(|output| sums[output] + terms[output]);
            }
            index += step;
        }
    }
    sums
}
