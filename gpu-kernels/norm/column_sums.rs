//! The gradients of the weight and the bias, which are sums down the columns.
//!
//! A block takes a strip of columns: its x runs along a row, and its y down the rows. Every sum has
//! one owner and a fixed order, so there are no atomics and every run gives the same bits.

use super::{Statistics, backward::Saved};
use crate::{
    device::{grid, thread},
    element::Float,
    row::{Format, Row, Rows, Shape, Source, Span, Totals},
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
    /// Runs beside the kernel that writes dx, as `Grid::waits_last` describes.
    pub beside_dx: bool,
}

/// Adds up what the backward's clusters left. It takes one sum at a time, to stay small enough to
/// share a multiprocessor with the backward before it and the one after it.
pub fn from_shares<T: Float>(
    FromShares {
        sums,
        dweight_shares,
        dbias_shares,
    }: &FromShares,
) {
    grid::launch_dependents();
    grid::wait_for_producers();
    for (output, shares) in [(sums.dweight, dweight_shares), (sums.dbias, dbias_shares)] {
        if output.is_present() {
            let shares = shares.stored_as(Format::Wide);
            sum_columns::<T, 1>(sums, [output], |row, span| [shares.line(row).load(span)]);
        }
    }
}

/// Reads x and dy for itself. This is for rows too wide for the backward to keep sums on chip, or
/// so few that its shares would be as large as they are.
pub fn from_rows<T: Float>(args: &FromRows) {
    let FromRows { sums, saved, .. } = args;
    grid::launch_dependents();
    if !args.beside_dx {
        grid::wait_for_producers();
    }
    sum_columns::<T, 2>(sums, [sums.dweight, sums.dbias], |row, span| {
        let [mean, rstd] = [saved.mean, saved.rstd].map(|values| values.get(row).unwrap_or(0.0));
        let [x, dy] = [saved.x, saved.dy].map(|rows| rows.line(row).load(span));
        let normalized = Statistics { mean, rstd }.normalize(x);
        [dy * saved.rounding.before_weight(normalized), dy]
    });
    // The next kernel waits for this one alone, so this must not end before dx is written.
    grid::wait_for_producers();
}

fn sum_columns<T: Float, const N: usize>(
    sums: &Sums,
    outputs: [Rows; N],
    terms: impl Fn(Row, Span<T>) -> [Vector<T>; N],
) {
    let totals = Totals::<1>::alone();
    let mut strip = thread::block_idx_x();
    while strip * strip_columns::<T>() < sums.shape.columns {
        let span = span_in(sums, strip);
        let own = sum_own_rows(sums, |row| terms(row, span));
        for index in 0..N {
            if outputs[index].is_present()
                && let Some([total]) = totals.merge([own[index]])
            {
                outputs[index].vector().store(span, total);
            }
        }
        strip += thread::grid_dim_x();
    }
}

fn sum_own_rows<T: Float, const N: usize>(
    Sums { shape, aligned, .. }: &Sums,
    terms: impl Fn(Row) -> [Vector<T>; N],
) -> [Vector<T>; N] {
    let mut sums = [Vector::splat(0.0); N];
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

fn span_in<T: Float>(sums: &Sums, strip: u32) -> Span<T> {
    let column = strip * strip_columns::<T>() + thread::thread_idx_x() * T::LANES as u32;
    Span::new(column as i32, sums.shape.columns, sums.aligned)
}

fn strip_columns<T: Float>() -> u32 {
    thread::block_dim_x() * T::LANES as u32
}
