//! The entries of the gated linear units, and what they take for granted.

use super::{Args, Sides, backward, forward};
use crate::fp8::Scaling;
use rowfuse_rows::{ForRows, Form, Format, Format::*, RowForm, Specialiser, entries};

entries! {
    pub static FORWARD: Args = forward::<T> => {
        glu_aligned: [F32, F16, Bf16] = dense().aligned().output(Native);
        glu_fp8_x2: [F16, Bf16] = dense().aligned().batch(2).output(E4m3);
        glu_alternating_x2: [F16, Bf16] = alternating().output(Native);
        glu: [F32, F16, Bf16] registers [128, 128] = any();
    }

    pub static BACKWARD: Args = backward::<T> => {
        glu_backward_aligned: [F32, F16, Bf16] = dense().aligned().backward();
        glu_backward_alternating_x2: [F16, Bf16] registers [128, 128] = alternating().backward();
        glu_backward: [F32, F16, Bf16] registers [128, 128] = any().backward();
    }
}

#[derive(Clone, Copy)]
struct Call {
    rows: RowForm,
    /// Whether the gate and up alternate, or else are dense.
    alternates: Option<bool>,
    y: Option<Format>,
    is_backward: bool,
}

fn any() -> Call {
    Call {
        rows: RowForm::ANY.in_order(),
        alternates: None,
        y: None,
        is_backward: false,
    }
}

fn dense() -> Call {
    Call {
        alternates: Some(false),
        ..any().one_turn()
    }
}

fn alternating() -> Call {
    Call {
        alternates: Some(true),
        ..any().one_turn().off_chip().batch(2)
    }
}

impl Call {
    fn output(mut self, format: Format) -> Self {
        self.y = Some(format);
        self
    }

    fn backward(mut self) -> Self {
        self.is_backward = true;
        self
    }

    #[inline(always)]
    fn sides(self, sides: &mut Sides, entry: &mut Specialiser) {
        let format = self.alternates.map(|it| if it { Absent } else { Native });
        entry.strided(&mut sides.gate, format, format.is_some());
        entry.strided(&mut sides.up, format, format.is_some());
        entry.alternating(&mut sides.alternating, self.alternates);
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
        entry.format(&mut args.y, self.y);
        entry.format(&mut args.dy, if self.is_backward { Native } else { Absent });
        let scaling = if self.y == Some(E4m3) {
            Scaling::ByBlock
        } else {
            Scaling::ByBlockOrNot
        };
        scaling.apply(&mut args.fp8, entry);
        self.sides(&mut args.inputs, entry);
        if self.is_backward {
            self.sides(&mut args.gradients, entry);
        }
    }
}
