//! The entries of the divergences, and what they take for granted.

use super::{Args, divergence};
use rowfuse_rows::{Capping, ForRows, Form, Format::Native, RowForm, Specialiser, entries};

entries! {
    pub static DIVERGENCE: Args = divergence::<T> => {
        divergence_kl_x2: [Bf16] registers [80, 80] = plain().training_by_kl();
        divergence_x2: [F32, F16, Bf16] registers [80, 80] = plain();
        divergence_any: [F32, F16, Bf16] registers [128, 128] = any();
    }
}

struct Call {
    rows: RowForm,
    is_plain: bool,
    trains_by_kl: bool,
}

fn any() -> Call {
    Call {
        rows: RowForm::ANY.in_order(),
        is_plain: false,
        trains_by_kl: false,
    }
}

/// Aligned logits of one type, with no softcap, and a team for each row.
fn plain() -> Call {
    Call {
        is_plain: true,
        ..any().aligned().one_turn().one_slab().batch(2)
    }
}

impl Call {
    /// The forward KL, with its gradient.
    fn training_by_kl(mut self) -> Self {
        self.trains_by_kl = true;
        self
    }
}

impl ForRows for Call {
    fn rows(&mut self) -> &mut RowForm {
        &mut self.rows
    }
}

impl Form<Args> for Call {
    #[inline(always)]
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        let capping = self.is_plain.then_some(Capping::None);
        entry.tiling(&mut args.tiling, self.rows);
        entry.format(&mut args.student, Native);
        entry.format(&mut args.teacher, self.is_plain.then_some(Native));
        entry.capping(&mut args.student_softcap, capping);
        entry.capping(&mut args.teacher_softcap, capping);
        entry.format(&mut args.gradient, self.trains_by_kl.then_some(Native));
        entry.fix_some(&mut args.formula.beta, self.trains_by_kl.then_some(0.0));
    }
}
