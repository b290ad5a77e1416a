//! The option values that entries pin. Each function overwrites some arguments with constants;
//! `entry` explains why that cannot change a result.

use crate::{
    cross_entropy::{Definition, rows},
    norm::{Rounding, backward, column_sums, forward},
    row::{Format, Format::*, Layout, Rows, Scalars},
};

impl forward::Args {
    /// What holds for every call: x has the element type.
    pub(crate) fn any(self) -> Self {
        Self {
            x: self.x.stored_as(Native),
            ..self
        }
    }

    pub(crate) fn on_chip(self) -> Self {
        Self {
            layout: self.layout.on_chip(),
            ..self.any()
        }
    }

    pub(crate) fn aligned(self) -> Self {
        Self {
            layout: self.layout.aligned(),
            gather: self.gather.dense(),
            ..self.any()
        }
    }

    pub(crate) fn one_turn(self) -> Self {
        Self {
            layout: self.layout.one_turn(),
            ..self
        }
    }

    pub(crate) fn one_stage(self) -> Self {
        Self {
            layout: Layout {
                stages: 1,
                ..self.layout
            },
            ..self
        }
    }

    pub(crate) fn weight(self, format: Format) -> Self {
        Self {
            weight: self.weight.stored_as(format),
            ..self
        }
    }

    pub(crate) fn bias(self, format: Format) -> Self {
        Self {
            bias: self.bias.stored_as(format),
            ..self
        }
    }

    /// The format of both the residual and the sum.
    pub(crate) fn residual(self, format: Format) -> Self {
        Self {
            residual: self.residual.stored_as(format),
            sum: self.sum.stored_as(format),
            ..self
        }
    }

    pub(crate) fn output(self, format: Format) -> Self {
        Self {
            y: self.y.stored_as(format),
            ..self
        }
    }

    /// No bias, no residual, and y in the element type.
    pub(crate) fn plain(self) -> Self {
        self.bias(Absent).residual(Absent).output(Native)
    }

    /// `plain`, but to E4M3 with one scale and one rounding.
    pub(crate) fn plain_fp8(mut self) -> Self {
        self.fp8.row_scale_inv = Scalars::ABSENT;
        self.rounding = Rounding::Single;
        self.plain().output(E4m3)
    }
}

impl backward::Args {
    /// What holds for every call: dy has the element type.
    pub(crate) fn any(mut self) -> Self {
        self.saved.dy = self.saved.dy.stored_as(Native);
        self
    }

    /// On chip, with x and dx in the element type too.
    pub(crate) fn on_chip(mut self) -> Self {
        self.saved.x = self.saved.x.stored_as(Native);
        Self {
            layout: self.layout.on_chip(),
            dx: self.dx.stored_as(Native),
            ..self.any()
        }
    }

    pub(crate) fn aligned(self) -> Self {
        Self {
            layout: self.layout.aligned(),
            ..self.on_chip()
        }
    }

    pub(crate) fn weight(self, format: Format) -> Self {
        Self {
            weight: self.weight.stored_as(format),
            ..self
        }
    }

    pub(crate) fn no_dsum(self) -> Self {
        Self {
            dsum: Rows::ABSENT,
            ..self
        }
    }

    pub(crate) fn no_dbias(self) -> Self {
        Self {
            dbias_shares: Rows::ABSENT,
            ..self
        }
    }
}

impl column_sums::Sums {
    fn aligned(self) -> Self {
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

impl column_sums::FromShares {
    pub(crate) fn aligned(self) -> Self {
        Self {
            sums: self.sums.aligned(),
            dweight_shares: self.dweight_shares.stored_as(Wide),
            ..self
        }
    }

    pub(crate) fn dbias(self) -> Self {
        Self {
            dbias_shares: self.dbias_shares.stored_as(Wide),
            ..self
        }
    }

    pub(crate) fn no_dbias(self) -> Self {
        Self {
            sums: self.sums.no_dbias(),
            dbias_shares: Rows::ABSENT,
            ..self
        }
    }
}

impl column_sums::FromRows {
    pub(crate) fn any(mut self) -> Self {
        self.saved.dy = self.saved.dy.stored_as(Native);
        self
    }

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
    pub(crate) fn any(self) -> Self {
        Self {
            logits: self.logits.stored_as(Native),
            ..self
        }
    }

    /// On chip, with no softcap, smoothing or class weights.
    pub(crate) fn plain(self) -> Self {
        let class_weights = Rows::ABSENT;
        let definition = Definition {
            class_weights,
            smoothing: 0.0,
            softcap: 0.0,
            ..self.definition
        };
        Self {
            layout: self.layout.on_chip(),
            definition,
            ..self.any()
        }
    }

    pub(crate) fn aligned(self) -> Self {
        Self {
            layout: self.layout.aligned(),
            ..self.any()
        }
    }

    pub(crate) fn one_turn(self) -> Self {
        Self {
            layout: self.layout.one_turn(),
            ..self
        }
    }

    pub(crate) fn gradient(self, format: Format) -> Self {
        Self {
            gradient: self.gradient.stored_as(format),
            ..self
        }
    }
}
