//! The entries of cross-entropy, and what they take for granted.

use super::{Summaries, rows, totals};
use rowfuse_rows::{
    Capping, ForRows, Form, Format, Format::*, PerColumn, RowForm, Specialiser, entries,
};

entries! {
    pub static CROSS_ENTROPY: rows::Args = rows::forward::<T> => {
        cross_entropy_x4: [F16, Bf16] registers [64, 48] = bare().aligned().one_turn().batch(4).gradient(Native).unsharded();
        cross_entropy_alone_wide_x4: [F32] registers [72, 72] = bare().aligned().off_chip().one_turn().batch(4).gradient(Absent);
        cross_entropy_alone_x4: [F16, Bf16] = bare().aligned().off_chip().one_turn().batch(4).gradient(Absent);
        cross_entropy_alone_ragged_x4: [F16, Bf16] registers [80, 80] = bare().unaligned().off_chip().one_turn().batch(4).gradient(Absent);
        cross_entropy_smoothed_x4: [F16, Bf16] = bare().smoothed().aligned().one_turn().batch(4).gradient(Native).unsharded();
        cross_entropy_alone_smoothed_x4: [Bf16] = bare().smoothed().aligned().one_turn().batch(4).gradient(Absent);
        cross_entropy_capped_x4: [F16, Bf16] = bare().capped().aligned().one_turn().batch(4).gradient(Native).unsharded();
        cross_entropy_ragged_x2: [F16, Bf16] = bare().unaligned().one_turn().batch(2).gradient(Native).unsharded();
        cross_entropy_aligned_roomy: [F16, Bf16] registers [72, 72] = any().aligned().one_turn();
        cross_entropy_aligned: [F32] registers [72, 64] = any().aligned().one_turn();
        cross_entropy: [F32, F16, Bf16] registers [128, 128] = any();
    }

    pub static CROSS_ENTROPY_BACKWARD: rows::Args = rows::backward::<T> => {
        cross_entropy_backward_x4: [F16, Bf16] = bare().aligned().one_turn().batch(4).gradient(Native).afresh();
        cross_entropy_backward_x2: [F16, Bf16] registers [128, 128] = bare().batch(2).gradient(Native);
        cross_entropy_backward_aligned: [F32, F16, Bf16] = any().aligned().one_turn().gradient(Native).afresh();
        cross_entropy_backward: [F32, F16, Bf16] registers [128, 128] = any().gradient(Native);
    }

    pub static COUNT_TARGETS: totals::Args = totals::count::<T> => {
        count_targets: [F32, F16, Bf16] = Totals;
    }

    pub static SUM_LOSSES: totals::Args = totals::sum_losses::<T> => {
        sum_losses: [F32, F16, Bf16];
    }
}

struct Loss {
    rows: RowForm,
    unweighted: bool,
    unsmoothed: bool,
    capping: Option<Capping>,
    gradient: Option<Format>,
    afresh: bool,
    unsharded: bool,
}

/// What holds for every call.
fn any() -> Loss {
    Loss {
        rows: RowForm::ANY.in_order(),
        unweighted: false,
        unsmoothed: false,
        capping: None,
        gradient: None,
        afresh: false,
        unsharded: false,
    }
}

/// On chip and in one slab, with no softcap, smoothing or class weights.
fn bare() -> Loss {
    Loss {
        unweighted: true,
        unsmoothed: true,
        capping: Some(Capping::None),
        ..any().on_chip().one_slab()
    }
}

impl Loss {
    fn gradient(mut self, format: Format) -> Self {
        self.gradient = Some(format);
        self
    }

    fn smoothed(mut self) -> Self {
        self.unsmoothed = false;
        self
    }

    fn capped(mut self) -> Self {
        self.capping = Some(Capping::Quick);
        self
    }

    fn unsharded(mut self) -> Self {
        self.unsharded = true;
        self
    }

    /// A backward that holds no gradient yet.
    fn afresh(mut self) -> Self {
        self.afresh = true;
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
        let definition = &mut args.definition;
        entry.tiling(&mut args.tiling, self.rows);
        entry.format(&mut args.logits, Native);
        entry.format(&mut args.gradient, self.gradient);
        entry.capping(&mut definition.softcap, self.capping);
        entry.fix_some(
            &mut definition.class_weights,
            self.unweighted.then_some(PerColumn::ABSENT),
        );
        entry.fix_some(&mut definition.smoothing, self.unsmoothed.then_some(0.0));
        entry.fix_some(&mut args.holds_gradient, self.afresh.then_some(false));
        entry.fix_some(
            &mut args.summaries,
            self.unsharded.then_some(Summaries::ABSENT),
        );
    }
}

struct Totals;

impl Form<totals::Args> for Totals {
    #[inline(always)]
    fn apply(self, args: &mut totals::Args, entry: &mut Specialiser) {
        entry.domain(&mut args.domain);
    }
}
