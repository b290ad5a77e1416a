//! The entries of the gated norm, and what they take for granted.

use super::{Args, dx, forward, sums, with_sums};
use crate::norm::NO_OFFSET;
use rowfuse_rows::{ForRows, Form, Format::*, Partials, PerSection, RowForm, Specialiser, entries};

entries! {
    pub static FORWARD: Args = forward::<T> => {
        gated_usual_x2: [Bf16] = Usual(Forward(ANY.aligned().one_turn().one_block().batch(2)));
        gated_x2: [F16, Bf16] = Forward(ANY.aligned().one_turn().batch(2));
        gated: [F32, F16, Bf16] registers [128, 128] = Forward(ANY);
    }

    pub static WITH_SUMS: Args = with_sums::<T> => {
        gated_backward_aligned_roomy: [F16] registers [168, 168] = Backward(ANY.aligned().steps(2));
        gated_backward_aligned: [F32, Bf16] registers [128, 128] = Backward(ANY.aligned().steps(2));
        gated_backward: [F32, F16, Bf16] registers [168, 168] = Backward(ANY.unaligned().steps(2));
    }

    pub static DX: Args = dx::<T> => {
        gated_dx_aligned: [F16, Bf16] registers [80, 80] = Backward(ANY.aligned().one_turn());
        gated_dx: [F32, F16, Bf16] registers [128, 128] = Backward(ANY);
    }

    pub static SUMS: Args = sums::<T> => {
        gated_sums: [F32, F16, Bf16] registers [128, 128] = Backward(ANY);
    }
}

const ANY: RowForm = RowForm::ANY;

struct Forward(RowForm);
struct Backward(RowForm);
/// The gate comes last, and the weight has the element type and no offset.
struct Usual(Forward);

impl Form<Args> for Usual {
    #[inline(always)]
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        self.0.apply(args, entry);
        entry.fix(&mut args.is_gate_first, false);
        entry.format(&mut args.weight, Native);
        entry.fix(&mut args.weighting.offset, NO_OFFSET);
    }
}

impl Form<Args> for Forward {
    #[inline(always)]
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        self.0.in_order().apply(&mut args.norm, entry);
        entry.format(&mut args.x, Native);
        entry.format(&mut args.gate, Native);
        entry.format(&mut args.y, Native);
        entry.format(&mut args.dy, Absent);
    }
}

impl Form<Args> for Backward {
    #[inline(always)]
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        self.0.in_order().apply(&mut args.norm, entry);
        entry.format(&mut args.x, Native);
        entry.format(&mut args.gate, Native);
        entry.format(&mut args.dy, Native);
        entry.format(&mut args.dx, Native);
        entry.format(&mut args.dgate, Native);
        entry.fix(&mut args.norm.sums.partials[1], Partials::ABSENT);
        entry.fix(&mut args.norm.sums.outputs[1], PerSection::ABSENT);
    }
}
