//! The entries of cross-entropy, and what they take for granted.

use super::{rows, totals};
use rowfuse_rows::{ForRows, Form, Format, Format::*, PerColumn, RowForm, Specialiser, entries};

entries! {
    pub static CROSS_ENTROPY: rows::Args = rows::forward::<T> => {
        cross_entropy_x4: [F16, Bf16] = bare().aligned().one_turn().batch(4).gradient(Native);
        cross_entropy_ragged_x2: [F16, Bf16] = bare().unaligned().one_turn().batch(2).gradient(Native);
        cross_entropy_aligned: [F32, F16, Bf16] = any().aligned().one_turn();
        cross_entropy: [F32, F16, Bf16] registers [128, 128] = any();
    }

    pub static CROSS_ENTROPY_BACKWARD: rows::Args = rows::backward::<T> => {
        cross_entropy_backward_x4: [F16, Bf16] = bare().aligned().one_turn().batch(4).gradient(Native);
        cross_entropy_backward_x2: [F16, Bf16] registers [128, 128] = bare().batch(2).gradient(Native);
        cross_entropy_backward: [F32, F16, Bf16] registers [128, 128] = any().gradient(Native);
    }

    pub static COUNT_TARGETS: totals::Args = totals::count::<T> => {
        count_targets: [F32, F16, Bf16] = Totals;
    }

    pub static SUM_LOSSES: totals::Args = totals::sum_losses => {
        sum_losses: [F32];
    }
}

struct Loss {
    rows: RowForm,
    bare: bool,
    gradient: Option<Format>,
}

/// What holds for every call.
fn any() -> Loss {
    Loss {
        rows: RowForm::ANY.in_order(),
        bare: false,
        gradient: None,
    }
}

/// On chip and in one slab, with no softcap, smoothing or class weights.
fn bare() -> Loss {
    Loss {
        bare: true,
        ..any().on_chip().one_slab()
    }
}

impl Loss {
    fn gradient(mut self, format: Format) -> Self {
        self.gradient = Some(format);
        self
    }
}

impl ForRows for Loss {
    fn rows(&mut self) -> &mut RowForm {
        &mut self.rows
    }
}

impl Form<rows::Args> for Loss {
    #[inline(always)]
    fn apply(self, args: &mut rows::Args, entry: &mut Specialiser) {
        entry.tiling(&mut args.tiling, self.rows);
        entry.format(&mut args.logits, Native);
        entry.format(&mut args.gradient, self.gradient);
        if self.bare {
            entry.fix(&mut args.definition.class_weights, PerColumn::ABSENT);
            entry.fix(&mut args.definition.smoothing, 0.0);
            entry.fix(&mut args.definition.softcap, 0.0);
        }
    }
}

struct Totals;

impl Form<totals::Args> for Totals {
    #[inline(always)]
    fn apply(self, args: &mut totals::Args, entry: &mut Specialiser) {
        entry.domain(&mut args.domain);
    }
}
