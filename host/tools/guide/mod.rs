//! The host's side of `docs/guide.md` and `docs/adding-a-kernel.md`.

pub mod expected;
mod softmax;
mod steps;

pub use softmax::softmax;
pub use steps::{EPS, Step};

use crate::{Error, Result, raw::Array};

/// The most rows, and the most columns. Kernels count both in 32 bits, and look some way ahead.
const LIMIT: usize = 1 << 30;

/// Checks that `x` is whole rows of `columns` and that `y` is like it, and returns the shape.
fn shape(x: Array, y: Array, columns: usize) -> Result<(u32, u32)> {
    let rows = x.len.checked_div(columns).unwrap_or(0);
    if rows * columns != x.len || ![rows, columns].iter().all(|n| (1..=LIMIT).contains(n)) {
        let reason = format!("{} elements are not 1 to 2^30 rows of {columns}", x.len);
        return Err(Error::invalid("x", reason));
    }
    if (y.dtype, y.len) != (x.dtype, x.len) {
        return Err(Error::invalid("y", "it must have the type and size of x"));
    }
    Ok((rows as u32, columns as u32))
}
