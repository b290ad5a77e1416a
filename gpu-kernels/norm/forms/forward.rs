use super::NO_OFFSET;
use crate::{
    fp8::Scaling,
    norm::{Rounding, forward::Args},
};
use rowfuse_rows::{ForRows, Form, Format, Format::*, RowForm, Specialiser, Transposition};

/// A format of `None` may be any.
#[derive(Clone, Copy)]
pub struct Forward {
    rows: RowForm,
    /// For the gather schedule: whether the rows of x have no gaps.
    gathers: Option<bool>,
    weight: Option<Format>,
    bias: Option<Format>,
    /// Of both the residual and the sum.
    residual: Option<Format>,
    y: Option<Format>,
    /// No offset, and one rounding.
    usual: bool,
    scaling: Scaling,
    transposes: bool,
}

/// What holds for every call.
pub fn every() -> Forward {
    Forward {
        scaling: Scaling::Any,
        ..any()
    }
}

/// Any call that has no scales for blocks.
pub fn any() -> Forward {
    Forward {
        rows: RowForm::ANY.in_order(),
        gathers: None,
        weight: None,
        bias: None,
        residual: None,
        y: None,
        usual: false,
        scaling: Scaling::NotByBlock,
        transposes: false,
    }
}

/// No bias or residual, and y in the element type.
pub fn bare() -> Forward {
    any().bias(Absent).residual(Absent).output(Native)
}

/// `bare`, aligned and in one slab.
pub fn plain() -> Forward {
    bare().aligned().one_slab()
}

/// As `plain`, but not aligned, and a team for each row.
pub fn ragged() -> Forward {
    bare().unaligned().one_slab().one_turn()
}

impl Forward {
    pub fn weight(mut self, format: Format) -> Self {
        self.weight = Some(format);
        self
    }

    /// A weight that has no offset, and one rounding.
    pub fn usual_weight(mut self, format: Format) -> Self {
        self.usual = true;
        self.weight(format)
    }

    pub fn bias(mut self, format: Format) -> Self {
        self.bias = Some(format);
        self
    }

    pub fn residual(mut self, format: Format) -> Self {
        self.residual = Some(format);
        self
    }

    pub fn output(mut self, format: Format) -> Self {
        self.y = Some(format);
        self
    }

    /// To E4M3, with one scale for all rows.
    pub fn fp8(self) -> Self {
        self.usual_weight(Native).scaled(Scaling::Single)
    }

    /// To E4M3.
    pub fn scaled(mut self, scaling: Scaling) -> Self {
        self.scaling = scaling;
        self.output(E4m3)
    }

    pub fn transposing(mut self) -> Self {
        self.transposes = true;
        self
    }

    pub fn gathering(mut self) -> Self {
        self.gathers = Some(false);
        self
    }

    pub fn gathering_dense_rows(mut self) -> Self {
        self.gathers = Some(true);
        self
    }
}

impl ForRows for Forward {
    fn rows(&mut self) -> &mut RowForm {
        &mut self.rows
    }
}

impl Form<Args> for Forward {
    #[inline(always)]
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        entry.tiling(&mut args.tiling, self.rows);
        match self.gathers {
            Some(dense) => entry.gathered(&mut args.gathered, dense),
            None => entry.format(&mut args.x, Native),
        }
        entry.vector_format(&mut args.weight, self.weight);
        entry.vector_format(&mut args.bias, self.bias);
        entry.format(&mut args.residual, self.residual);
        entry.format(&mut args.sum, self.residual);
        entry.format(&mut args.y, self.y);
        entry.bands(&mut args.transposed, self.transposes);
        if self.usual {
            entry.fix(&mut args.weight_offset, NO_OFFSET);
            entry.fix(&mut args.rounding, Rounding::Single);
        }
        if self.rows.is_unaligned()
            || self.transposes
            || self.y != Some(E4m3)
            || matches!(self.scaling, Scaling::ByRow | Scaling::ByBlock)
        {
            entry.ignore(&mut args.favours_y, false);
        }
        self.scaling.apply(&mut args.fp8, entry);
    }
}

/// A transposition from aligned rows.
#[derive(PartialEq)]
pub enum Bytes {
    ToAligned,
    ToRagged,
}

impl Form<Transposition> for Bytes {
    #[inline(always)]
    fn apply(self, args: &mut Transposition, entry: &mut Specialiser) {
        entry.transposition(args, self == Self::ToAligned);
    }
}
