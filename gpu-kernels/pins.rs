//! The option values that entries pin. Each function overwrites some arguments with constants;
//! `entry` explains why that cannot change a result.

use crate::{
    cross_entropy::{Definition, rows, totals},
    norm::{Rounding, backward, column_sums, forward, fp8},
    row::{Format, Format::*, Framing, Layout, Rows, Scalars, Slabs},
};

/// Gives a kernel's arguments the pins of their layout.
macro_rules! layout_pins {
    ($($args:ty),*) => {$(
        #[allow(dead_code, reason = "no kernel uses them all")]
        impl $args {
            layout_pins!(@each
                on_chip() aligned() unaligned() in_step() narrow() in_order() one_slab() one_stage()
                one_turn() batch(spans) steps(spans)
            );
        }
    )*};
    (@each $($pin:ident($($value:ident)?))*) => {$(
        #[inline]
        pub(crate) fn $pin(self $(, $value: u32)?) -> Self {
            Self { layout: self.layout.$pin($($value)?), ..self }
        }
    )*};
}

layout_pins!(forward::Args, backward::Args, rows::Args);

/// What `derive(PartialEq)` does, but always inlined and with no early exit. When the host compares
/// arguments with their pinned copy, the compiler then drops the copy, and every field that is not
/// pinned.
macro_rules! inlined_equality {
    ($($args:ty { $($field:ident)* })*) => {$(
        impl PartialEq for $args {
            #[inline(always)]
            fn eq(&self, other: &Self) -> bool {
                let Self { $($field),* } = self;
                $((*$field == other.$field))&*
            }
        }
    )*};
}

inlined_equality! {
    Layout {
        shape inverse_columns threads cluster clusters steps boundary slots stage_slots stages
        early_clusters early_turns one_turn on_chip interleaved framing in_step unrolling
    }
    fp8::Args { scale scale_inv row_scale_inv amax }
    forward::Args {
        layout x gather residual weight bias y sum transposed mean rstd fp8 eps weight_offset rounding
    }
    backward::Args { layout saved weight dsum dx dweight_shares dbias_shares sums weight_offset }
    rows::Args {
        layout definition logits gradient upstream losses lse bad_target holds_unit_gradient
    }
    column_sums::FromShares { sums dweight_shares dbias_shares }
    totals::Args { shape definition losses total_loss empty_mean_is_zero }
}

impl forward::Args {
    /// What holds for every call: x has the element type. Only `transposing` undoes the rest.
    #[inline]
    pub(crate) fn any(self) -> Self {
        Self {
            layout: self.layout.any().in_order(),
            x: self.x.stored_as(Native),
            transposed: self.transposed.stored_as(Absent),
            ..self
        }
    }

    #[inline]
    pub(crate) fn transposing(self) -> Self {
        Self {
            transposed: self.transposed.stored_as(Native),
            ..self
        }
    }

    /// Aligned, in one slab, with no bias or residual, and y in the element type.
    #[inline]
    pub(crate) fn plain(self) -> Self {
        self.bare().aligned().one_slab()
    }

    /// As `plain`, but not aligned, and a team for each row.
    #[inline]
    pub(crate) fn ragged(self) -> Self {
        self.bare().unaligned().one_slab().one_turn()
    }

    /// No bias or residual, and y in the element type.
    #[inline]
    pub(crate) fn bare(self) -> Self {
        self.any().bias(Absent).residual(Absent).output(Native)
    }

    /// A weight in `format` that has no offset, and one rounding. Adding -0 changes no value, so
    /// the compiler can drop it, which it cannot with +0.
    #[inline]
    pub(crate) fn usual_weight(self, format: Format) -> Self {
        Self {
            weight_offset: -0.0,
            rounding: Rounding::Single,
            ..self.weight(format)
        }
    }

    /// To E4M3, with one scale for all rows.
    #[inline]
    pub(crate) fn fp8(mut self) -> Self {
        self.fp8.row_scale_inv = Scalars::ABSENT;
        self.usual_weight(Native).output(E4m3)
    }

    #[inline]
    pub(crate) fn dense(self) -> Self {
        Self {
            gather: self.gather.dense(),
            ..self
        }
    }

    #[inline]
    pub(crate) fn weight(self, format: Format) -> Self {
        Self {
            weight: self.weight.stored_as(format),
            ..self
        }
    }

    #[inline]
    pub(crate) fn bias(self, format: Format) -> Self {
        Self {
            bias: self.bias.stored_as(format),
            ..self
        }
    }

    /// The format of both the residual and the sum.
    #[inline]
    pub(crate) fn residual(self, format: Format) -> Self {
        Self {
            residual: self.residual.stored_as(format),
            sum: self.sum.stored_as(format),
            ..self
        }
    }

    #[inline]
    pub(crate) fn output(self, format: Format) -> Self {
        Self {
            y: self.y.stored_as(format),
            ..self
        }
    }
}

impl backward::Args {
    /// What holds for every call: dy has the element type.
    #[inline]
    pub(crate) fn any(mut self) -> Self {
        self.saved.dy = self.saved.dy.stored_as(Native);
        Self {
            layout: self.layout.any(),
            ..self
        }
    }

    /// What holds for every call of `with_sums`.
    #[inline]
    pub(crate) fn summing(self, steps: u32) -> Self {
        self.any().on_chip().steps(steps)
    }

    /// For the blocks that sum: one slab, no mean or dbias, and aligned or not along with the others.
    #[inline]
    pub(crate) fn sums_alike(mut self) -> Self {
        self.sums.aligned = self.layout.framing == Framing::Aligned;
        self.sums.shape.slabs = Slabs::ONE;
        self.saved.mean = Scalars::ABSENT;
        self.in_order().no_dbias()
    }

    /// In one slab, with x and dx in the element type too.
    #[inline]
    pub(crate) fn native(mut self) -> Self {
        self.saved.x = self.saved.x.stored_as(Native);
        Self {
            dx: self.dx.stored_as(Native),
            ..self.one_slab()
        }
    }

    /// `native`, with no dsum, one rounding, and a weight in the element type with no offset.
    #[inline]
    pub(crate) fn usual(mut self) -> Self {
        self.saved.rounding = Rounding::Single;
        Self {
            dsum: Rows::ABSENT,
            weight: self.weight.stored_as(Native),
            weight_offset: -0.0,
            ..self.native()
        }
    }

    #[inline]
    pub(crate) fn no_dbias(self) -> Self {
        Self {
            dbias_shares: Rows::ABSENT,
            sums: self.sums.no_dbias(),
            ..self
        }
    }
}

impl column_sums::Sums {
    #[inline]
    pub(crate) fn aligned(self) -> Self {
        Self {
            aligned: true,
            ..self
        }
    }

    fn no_dbias(self) -> Self {
        Self {
            dbias: Rows::ABSENT,
            ..self
        }
    }
}

impl column_sums::FromRows {
    #[inline]
    pub(crate) fn any(mut self) -> Self {
        self.saved.dy = self.saved.dy.stored_as(Native);
        self
    }

    #[inline]
    pub(crate) fn aligned(mut self) -> Self {
        self.saved.x = self.saved.x.stored_as(Native);
        Self {
            sums: self.sums.aligned(),
            ..self.any()
        }
    }
}

impl rows::Args {
    /// What holds for every call: the logits have the element type.
    #[inline]
    pub(crate) fn any(self) -> Self {
        Self {
            layout: self.layout.any().in_order(),
            logits: self.logits.stored_as(Native),
            ..self
        }
    }

    /// On chip and in one slab, with no softcap, smoothing or class weights.
    #[inline]
    pub(crate) fn bare(self) -> Self {
        let class_weights = Rows::ABSENT;
        let definition = Definition {
            class_weights,
            smoothing: 0.0,
            softcap: 0.0,
            ..self.definition
        };
        Self {
            definition,
            ..self.any().on_chip().one_slab()
        }
    }

    #[inline]
    pub(crate) fn gradient(self, format: Format) -> Self {
        Self {
            gradient: self.gradient.stored_as(format),
            ..self
        }
    }
}
