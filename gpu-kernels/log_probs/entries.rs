//! The entries of the log-probabilities, and what they take for granted.

use super::{Args, backward::backward, forward::forward};
use rowfuse_rows::{Capping, ForRows, Form, Format::Native, RowForm, Specialiser, entries};

entries! {
    pub static FORWARD: Args = forward::<T> => {
        log_probs_wide_x4: [F32] registers [80, 88] = uncapped().aligned().off_chip().batch(4);
        log_probs_x4: [F16, Bf16] registers [72, 72] = uncapped().aligned().off_chip().batch(4);
        log_probs_ragged_x4: [F16, Bf16] registers [80, 80] = uncapped().unaligned().off_chip().batch(4);
        log_probs: [F32, F16, Bf16] registers [128, 128] = any();
    }

    pub static BACKWARD: Args = backward::<T> => {
        log_probs_backward_x4: [F32, F16, Bf16] = uncapped().aligned().batch(4).writing();
        log_probs_backward_ragged_x2: [F16, Bf16] = uncapped().unaligned().batch(2).writing();
        log_probs_backward: [F32, F16, Bf16] registers [128, 128] = any().writing();
    }
}

struct Call {
    rows: RowForm,
    capping: Option<Capping>,
    is_writing: bool,
}

fn any() -> Call {
    Call {
        rows: RowForm::ANY.in_order(),
        capping: None,
        is_writing: false,
    }
}

/// With a team for each row.
fn uncapped() -> Call {
    Call {
        capping: Some(Capping::None),
        ..any().one_turn()
    }
}

impl Call {
    fn writing(self) -> Self {
        Self {
            is_writing: true,
            ..self
        }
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
        entry.tiling(&mut args.tiling, self.rows);
        entry.format(&mut args.logits, Native);
        entry.format(&mut args.gradient, self.is_writing.then_some(Native));
        entry.capping(&mut args.softcap, self.capping);
    }
}
