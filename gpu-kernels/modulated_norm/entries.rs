//! The entries of the modulated norms, and what they take for granted.

use super::{Args, dx, forward, sums, with_sums};
use crate::norm::{Layer, Rms, Rounding};
use rowfuse_rows::{ForRows, Form, Format::*, RowForm, Specialiser, entries};

entries! {
    pub static RMS_FORWARD: Args = forward::<T, Rms> => {
        modulated_rms_bare_x2: [F16, Bf16] = bare().one_turn().batch(2);
        modulated_rms_aligned: [F16, Bf16] = any().aligned().one_turn();
        modulated_rms: [F32, F16, Bf16] registers [128, 128] = any();
    }

    pub static LAYER_FORWARD: Args = forward::<T, Layer> => {
        modulated_layer_bare_x2: [F16, Bf16] = bare().one_turn().batch(2);
        modulated_layer_aligned: [F32, F16, Bf16] = any().aligned().one_turn();
        modulated_layer: [F32, F16, Bf16] registers [128, 128] = any();
    }

    pub static RMS_WITH_SUMS: Args = with_sums::<T, Rms> => {
        modulated_rms_backward_bare: [F16, Bf16] registers [128, 128] = bare().steps(2).backward();
        modulated_rms_backward: [F32, F16, Bf16] registers [224, 224] = any().on_chip().steps(2).backward();
    }

    pub static LAYER_WITH_SUMS: Args = with_sums::<T, Layer> => {
        modulated_layer_backward_bare: [F16, Bf16] registers [128, 128] = bare().steps(2).backward();
        modulated_layer_backward: [F32, F16, Bf16] registers [224, 224] = any().on_chip().steps(2).backward();
    }

    pub static RMS_DX: Args = dx::<T, Rms> => {
        modulated_rms_dx: [F32, F16, Bf16] registers [128, 128] = any().backward();
    }

    pub static LAYER_DX: Args = dx::<T, Layer> => {
        modulated_layer_dx_aligned: [F16, Bf16] registers [80, 80] = any().aligned().one_turn().backward();
        modulated_layer_dx: [F32, F16, Bf16] registers [128, 128] = any().backward();
    }

    pub static SUMS: Args = sums::<T> => {
        modulated_sums: [F32, F16, Bf16] registers [128, 128] = any().backward();
    }
}

struct Call {
    rows: RowForm,
    is_bare: bool,
    is_backward: bool,
}

fn any() -> Call {
    Call {
        rows: RowForm::ANY.in_order(),
        is_bare: false,
        is_backward: false,
    }
}

/// Aligned, with no weight or bias, and a scale and a shift for each sample in the element type.
fn bare() -> Call {
    Call {
        is_bare: true,
        ..any().aligned()
    }
}

impl Call {
    fn backward(mut self) -> Self {
        self.is_backward = true;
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
        self.rows.apply(&mut args.norm, entry);
        entry.format(&mut args.x, Native);
        if self.is_backward {
            entry.format(&mut args.dy, Native);
            entry.format(&mut args.dx, Native);
            entry.nested(&mut args.shift, Absent);
        } else {
            entry.format(&mut args.y, Native);
            entry.format(&mut args.dy, Absent);
        }
        if self.is_bare {
            entry.nested(&mut args.scale, Native);
            entry.nested(&mut args.shift, (!self.is_backward).then_some(Native));
            entry.vector_format(&mut args.weight, Absent);
            entry.vector_format(&mut args.bias, Absent);
            entry.fix(&mut args.weighting.rounding, Rounding::Single);
            entry.fix(&mut args.is_per_row, false);
            entry.fix(&mut args.sums_parameters, false);
        }
    }
}
