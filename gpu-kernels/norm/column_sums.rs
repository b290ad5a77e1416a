//! The gradients of the weight and the bias, which are sums down the columns.

use super::{Statistics, backward::Saved};
use rowfuse_rows::{Float, Partials, PerColumn, Source, Strips};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sums {
    pub strips: Strips,
    pub dweight: PerColumn,
    pub dbias: PerColumn,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct FromPartials {
    pub sums: Sums,
    /// Of dweight and of dbias.
    pub partials: [Partials; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct FromRows {
    pub sums: Sums,
    pub saved: Saved,
}

/// Adds up what the backward's clusters left.
pub fn from_partials<T: Float>(FromPartials { sums, partials }: &FromPartials) {
    (sums.strips).sum_partials::<T>(*partials, [sums.dweight, sums.dbias]);
}

/// Reads x and dy for itself. This is for rows too wide for the backward to keep sums on chip, or
/// so few that its partial sums would be as large as they are.
pub fn from_rows<T: Float>(FromRows { sums, saved }: &FromRows) {
    (sums.strips).sum_rows::<T, 2>([sums.dweight, sums.dbias], |row, span| {
        let mean = saved.mean.get(row).unwrap_or(0.0);
        let rstd = saved.rstd.get(row).unwrap_or(0.0);
        let (x, dy) = (saved.x.line(row).load(span), saved.dy.line(row).load(span));
        let normalized = Statistics { mean, rstd }.normalize(x);
        [dy * saved.rounding.before_weight(normalized), dy]
    });
}
