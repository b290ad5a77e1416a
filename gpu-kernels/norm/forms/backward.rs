use super::NO_OFFSET;
use crate::norm::{
    Rounding,
    backward::Args,
    column_sums::{FromPartials, FromRows},
};
use rowfuse_rows::{
    ForRows, Form, Format::Native, Partials, PerColumn, RowForm, Rows, Scalars, Specialiser,
};

#[derive(Clone, Copy)]
pub struct Backward {
    rows: RowForm,
    native: bool,
    usual: bool,
    no_dbias: bool,
    sums_alike: bool,
}

/// What holds for every call of `dx_only`.
pub fn dx() -> Backward {
    Backward {
        rows: RowForm::ANY,
        native: false,
        usual: false,
        no_dbias: false,
        sums_alike: false,
    }
}

/// What holds for every call of `with_sums`.
pub fn summing(steps: u32) -> Backward {
    dx().on_chip().steps(steps)
}

impl Backward {
    /// In one slab, with x and dx in the element type too.
    pub fn native(mut self) -> Self {
        self.native = true;
        self.one_slab()
    }

    /// `native`, with no dsum, one rounding, and a weight in the element type with no offset.
    pub fn usual(mut self) -> Self {
        self.usual = true;
        self.native()
    }

    pub fn no_dbias(mut self) -> Self {
        self.no_dbias = true;
        self
    }

    /// For the blocks that sum: one slab, no mean or dbias, and aligned or not along with the others.
    pub fn sums_alike(mut self) -> Self {
        self.sums_alike = true;
        self.in_order().no_dbias()
    }
}

impl ForRows for Backward {
    fn rows(&mut self) -> &mut RowForm {
        &mut self.rows
    }
}

impl Form<Args> for Backward {
    #[inline(always)]
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        entry.tiling(&mut args.tiling, self.rows);
        entry.format(&mut args.saved.dy, Native);
        let aligned = self.sums_alike.then_some(self.rows.is_aligned());
        entry.strips(&mut args.sums.strips, aligned, self.sums_alike);
        if self.native {
            entry.format(&mut args.saved.x, Native);
            entry.format(&mut args.dx, Native);
            entry.fix(&mut args.rounded_dx, Rows::ABSENT);
        }
        if self.usual {
            entry.fix(&mut args.dsum, Rows::ABSENT);
            entry.vector_format(&mut args.weight, Native);
            entry.fix(&mut args.weight_offset, NO_OFFSET);
            entry.fix(&mut args.saved.rounding, Rounding::Single);
        }
        if self.no_dbias {
            entry.fix(&mut args.dbias_partials, Partials::ABSENT);
            entry.fix(&mut args.sums.dbias, PerColumn::ABSENT);
        }
        if self.sums_alike {
            entry.fix(&mut args.saved.mean, Scalars::ABSENT);
        }
    }
}

/// For the sums down the columns in a kernel of their own.
#[derive(Clone, Copy, PartialEq)]
pub enum Columns {
    Aligned,
    /// For partial sums, this also means that they are not aligned.
    Any,
}

impl Form<FromPartials> for Columns {
    #[inline(always)]
    fn apply(self, args: &mut FromPartials, entry: &mut Specialiser) {
        entry.strips(&mut args.sums.strips, Some(self == Self::Aligned), false);
    }
}

impl Form<FromRows> for Columns {
    #[inline(always)]
    fn apply(self, args: &mut FromRows, entry: &mut Specialiser) {
        let aligned = self == Self::Aligned;
        entry.strips(&mut args.sums.strips, aligned.then_some(true), false);
        entry.format(&mut args.saved.dy, Native);
        entry.format(&mut args.saved.x, aligned.then_some(Native));
    }
}
