//! The view of a matrix whose rows a kernel picks by number.

use super::{Format, Line, Row, Rows, Slabs, Source};
use crate::Specialiser;

/// Rows in slabs, and slabs in batches, of sizes that are the view's own. As a [`Source`], it has a row
/// for each of the domain's.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Nested {
    batch: Rows,
    batch_stride: i64,
    slab_rows: Slabs,
    batch_slabs: Slabs,
    rows: u32,
}

impl Nested {
    pub const ABSENT: Self = Self {
        batch: Rows::ABSENT,
        batch_stride: 0,
        slab_rows: Slabs::ONE,
        batch_slabs: Slabs::ONE,
        rows: 0,
    };

    /// The sizes are those of a slab in rows, and of a batch in slabs. The stride is in bytes.
    ///
    /// # Safety
    /// Each of the `rows`, of which there are at most 2^30, is as [`Rows::new`] demands.
    pub unsafe fn new(batch: Rows, sizes: [Slabs; 2], batch_stride: i64, rows: u32) -> Self {
        Self {
            batch,
            batch_stride,
            slab_rows: sizes[0],
            batch_slabs: sizes[1],
            rows,
        }
    }

    /// Row `index`, for the turn of `row`. It does not exist unless both do.
    pub fn pick(&self, row: Row, index: u32) -> Line {
        let (slab, in_slab) = self.slab_rows.divide(index);
        let (batch, slab) = self.batch_slabs.divide(slab);
        let batch = (self.batch).moved(self.batch_stride.wrapping_mul(batch.into()));
        batch.line(Row {
            slab,
            in_slab,
            ..row.only_if(index < self.rows)
        })
    }
}

impl Source for Nested {
    fn format(&self) -> Format {
        self.batch.format()
    }

    fn line(&self, row: Row) -> Line {
        self.pick(row, row.index)
    }
}

impl Specialiser {
    /// The entry takes a nested matrix to have this format, if it is given one.
    #[inline(always)]
    pub fn nested(&mut self, view: &mut Nested, format: impl Into<Option<Format>>) {
        self.format(&mut view.batch, format);
    }
}
