//! The view of a matrix whose rows a kernel picks by number.

use super::{Format, Line, Row, Rows, Slabs, Source};
use crate::Specialiser;

/// Rows in slabs, and slabs in batches, of sizes that are the view's own. As a [`Source`], it has a row
/// for each of the domain's.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Nested {
    /// Its slab stride, like the next field, is what the levels below do not already add.
    batch: Rows,
    batch_step: i64,
    slab_rows: Slabs,
    batch_slabs: Slabs,
    rows: u32,
}

impl Nested {
    pub const ABSENT: Self = Self {
        batch: Rows::ABSENT,
        batch_step: 0,
        slab_rows: Slabs::ONE,
        batch_slabs: Slabs::ONE,
        rows: 0,
    };

    /// The sizes are those of a slab in rows, and of a batch in slabs. The stride is in bytes.
    ///
    /// # Safety
    /// Each of the `rows`, of which there are at most 2^30, is as [`Rows::new`] demands.
    pub unsafe fn new(mut batch: Rows, sizes: [Slabs; 2], batch_stride: i64, rows: u32) -> Self {
        let [slab_rows, batch_slabs] = sizes.map(|size| i64::from(size.rows()));
        let step = |stride: i64, size: i64, inner: i64, held: i64| match held < rows.into() {
            true => stride.wrapping_sub(size.wrapping_mul(inner)),
            false => 0,
        };
        let batch_step = step(
            batch_stride,
            batch_slabs,
            batch.slab_stride,
            slab_rows * batch_slabs,
        );
        batch.slab_stride = step(batch.slab_stride, slab_rows, batch.row_stride, slab_rows);
        Self {
            batch,
            batch_step,
            slab_rows: sizes[0],
            batch_slabs: sizes[1],
            rows,
        }
    }

    /// Row `index`, for the turn of `row`. It does not exist unless both do.
    pub fn pick(&self, row: Row, index: u32) -> Line {
        let (slab, _) = self.slab_rows.divide(index);
        let (batch, _) = self.batch_slabs.divide(slab);
        let batch = (self.batch).moved(self.batch_step.wrapping_mul(batch.into()));
        batch.line(Row {
            slab,
            in_slab: index,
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

    /// The entry takes its rows to be evenly spaced.
    #[inline(always)]
    pub fn evenly_spaced(&mut self, view: &mut Nested) {
        self.fix(&mut view.batch.slab_stride, 0);
        self.fix(&mut view.batch_step, 0);
    }

    /// The entry takes two matrices to be laid out alike, and their slabs to be evenly spaced.
    #[inline(always)]
    pub(super) fn alike(&mut self, one: &mut Nested, other: &mut Nested) {
        self.fix(&mut one.batch_step, 0);
        self.fix(&mut other.batch_step, 0);
        self.fix(&mut other.batch.row_stride, one.batch.row_stride);
        self.fix(&mut other.batch.slab_stride, one.batch.slab_stride);
        self.fix(&mut other.slab_rows, one.slab_rows);
        self.fix(&mut other.rows, one.rows);
    }
}
