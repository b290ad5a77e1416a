//! The rows and columns of a problem, and how a row's number leads to its place.

use crate::{Float, Precision, Specialiser};

/// Numbers alone. A [`Domain`] is a shape that a kernel may index its views by.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Shape {
    pub rows: u32,
    pub columns: u32,
    pub slabs: Slabs,
}

impl Shape {
    /// All rows in one slab.
    pub fn new(rows: u32, columns: u32) -> Self {
        Self {
            rows,
            columns,
            slabs: Slabs::ONE,
        }
    }

    pub(super) fn row(&self, index: u32) -> Row {
        let (slab, in_slab) = self.slabs.divide(index);
        Row {
            index,
            slab,
            in_slab,
            exists: index < self.rows,
            stage_offset: 0,
            is_first: true,
        }
    }
}

/// The shape that every view of a kernel covers, and their element type. All rows and spans come from
/// it, so safe code cannot name a place outside the views:
///
/// ```compile_fail,E0624
/// # use rowfuse_rows::{Rows, Shape, Source};
/// # fn stray(y: Rows) {
/// y.line(Shape::new(1 << 20, 8).row(999_999));
/// # }
/// ```
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Domain {
    pub(super) shape: Shape,
    pub(super) precision: Precision,
}

impl Domain {
    /// # Safety
    /// Every view of the kernel that is given this was made for this shape and element type. The shape
    /// has at most 2^30 rows and columns.
    pub unsafe fn new(shape: Shape, precision: Precision) -> Self {
        Self { shape, precision }
    }

    pub fn rows(&self) -> u32 {
        self.shape.rows
    }

    pub fn columns(&self) -> u32 {
        self.shape.columns
    }

    /// Row `index`, which need not exist.
    pub fn row(&self, index: u32) -> Row {
        self.shape.row(index)
    }

    /// The width for a span of `T`. An entry has fixed its type, so the check costs nothing.
    pub(super) fn columns_of<T: Float>(&self) -> u32 {
        assert!(
            self.precision == T::PRECISION,
            "the views have another element type"
        );
        self.shape.columns
    }
}

impl Specialiser {
    /// The entry takes the domain to have its own element type.
    #[inline(always)]
    pub fn domain(&mut self, domain: &mut Domain) {
        self.fix(&mut domain.precision, self.precision);
    }
}

/// The number of rows in a slab. The GPU has no integer division, so the host also works out a
/// multiplier that stands in for it, exactly, for every row below 2^31.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Slabs {
    rows: u32,
    reciprocal: u32,
    shift: u32,
}

impl Slabs {
    /// Every row is in slab 0.
    pub const ONE: Self = Self {
        rows: 0,
        reciprocal: 0,
        shift: 0,
    };

    pub fn of(rows: u32) -> Self {
        let shift = 31 + rows.next_power_of_two().ilog2();
        Self {
            rows,
            reciprocal: (1u64 << shift).div_ceil(rows.into()) as u32,
            shift,
        }
    }

    /// The slab of row `index`, and its place there.
    pub(super) fn divide(self, index: u32) -> (u32, u32) {
        let slab = ((u64::from(index) * u64::from(self.reciprocal)) >> self.shift) as u32;
        (slab, index.wrapping_sub(slab.wrapping_mul(self.rows)))
    }

    /// 0 for [`Self::ONE`].
    pub fn rows(self) -> u32 {
        self.rows
    }
}

/// A row's place in the operands, and in its team's turns.
///
/// All teams of a block take every turn, since they share barriers. Past the last row they get one
/// that does not exist: it reads as zeros, and drops what is written.
#[derive(Clone, Copy)]
pub struct Row {
    pub(super) index: u32,
    pub(super) slab: u32,
    pub(super) in_slab: u32,
    pub(super) exists: bool,
    /// Where its stage lies among a thread's slots.
    pub(super) stage_offset: u32,
    pub(super) is_first: bool,
}

impl Row {
    pub fn index(self) -> u32 {
        self.index
    }

    pub fn slab(self) -> u32 {
        self.slab
    }

    /// Its place among the rows of its slab.
    pub fn in_slab(self) -> u32 {
        self.in_slab
    }

    /// The same row, or else one that does not exist.
    pub fn only_if(self, wanted: bool) -> Self {
        Self {
            exists: self.exists && wanted,
            ..self
        }
    }

    pub fn exists(self) -> bool {
        self.exists
    }
}

#[cfg(test)]
mod tests {
    use super::{Shape, Slabs};

    #[test]
    fn the_multiplier_divides_exactly() {
        let last = (1 << 31) - 1;
        for per_slab in (1..300).chain([65535, 65537, 1_000_003, (1 << 30) - 1, 1 << 30]) {
            let shape = Shape {
                slabs: Slabs::of(per_slab),
                ..Shape::new(last, 1)
            };
            let last_slab = last / per_slab * per_slab;
            for index in [0, per_slab - 1, per_slab, last_slab - 1, last_slab, last] {
                let row = shape.row(index);
                assert_eq!(
                    (row.slab, row.in_slab),
                    (index / per_slab, index % per_slab)
                );
            }
        }
    }
}
