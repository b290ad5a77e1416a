//! The entries of the rotations, and what they take for granted.

use super::{Args, Heads, backward, forward};
use crate::norm::NO_OFFSET;
use rowfuse_rows::{ForRows, Form, Format, Format::*, RowForm, Specialiser, entries};

entries! {
    pub static FORWARD: Args = forward::<T> => {
        rope_halves: [F16, Bf16] = halves().weights(Absent);
        rope_halves_wide: [Bf16] = halves().tables(Wide).weights(Absent);
        rope_normed_dense: [Bf16] = dense();
        rope_normed_halves: [F16, Bf16] registers [80, 80] = halves().weights(Native);
        rope_paired: [F32, F16, Bf16] registers [128, 128] = paired();
        rope: [F32, F16, Bf16] registers [128, 128] = any();
    }

    pub static WITHOUT_NORM: Args = backward::without_norm::<T> => {
        rope_backward_halves: [F16, Bf16] = halves().weights(Absent).backward();
        rope_backward_halves_wide: [Bf16] = halves().tables(Wide).weights(Absent).backward();
        rope_backward_paired: [F32, F16, Bf16] registers [128, 128] = paired().weights(Absent).backward();
        rope_backward: [F32, F16, Bf16] registers [128, 128] = any().weights(Absent).backward();
    }

    /// The first two have the same registers, since a plan does not depend on how the heads are spaced.
    pub static WITH_SUMS: Args = backward::with_sums::<T> => {
        rope_normed_backward_dense: [Bf16] registers [168, 128] = dense().backward();
        rope_normed_backward_halves: [F16, Bf16] registers [168, 128] = halves().weights(Native).backward();
        rope_normed_backward_paired: [F32, F16, Bf16] registers [224, 224] = paired().backward();
        rope_normed_backward: [F32, F16, Bf16] registers [255, 255] = any().on_chip().steps(2).backward();
    }

    pub static DX: Args = backward::dx::<T> => {
        rope_normed_dx_halves: [F16, Bf16] registers [128, 128] = halves().weights(Native).backward();
        rope_normed_dx_paired: [F32, F16, Bf16] registers [128, 128] = any().on_chip().steps(2).in_spans(true).backward();
        rope_normed_dx: [F32, F16, Bf16] registers [128, 128] = any().in_spans(false).backward();
    }

    pub static SUMS: Args = backward::sums::<T> => {
        rope_sums: [F32, F16, Bf16] registers [128, 128] = any().backward();
    }
}

#[derive(Clone, Copy)]
struct Call {
    rows: RowForm,
    in_spans: Option<bool>,
    /// Only for halves.
    tables: Option<Format>,
    is_dense: bool,
    weights: Option<Format>,
    is_backward: bool,
}

fn any() -> Call {
    Call {
        rows: RowForm::ANY.in_order(),
        in_spans: None,
        tables: None,
        is_dense: false,
        weights: None,
        is_backward: false,
    }
}

/// Aligned, and each thread has the partners of its spans.
fn paired() -> Call {
    any().aligned().steps(2).in_spans(true)
}

/// `paired`, not interleaved, and with tables in the element type.
fn halves() -> Call {
    paired().tables(Native)
}

/// `halves` with weights that have no offset, of evenly spaced heads that turn in full.
fn dense() -> Call {
    Call {
        is_dense: true,
        ..halves().weights(Native).one_block()
    }
}

impl Call {
    fn in_spans(mut self, in_spans: bool) -> Self {
        self.in_spans = Some(in_spans);
        self
    }

    fn tables(mut self, format: Format) -> Self {
        self.tables = Some(format);
        self
    }

    fn weights(mut self, format: Format) -> Self {
        self.weights = Some(format);
        self
    }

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

#[inline(always)]
fn heads(heads: &mut Heads, is_present: bool, entry: &mut Specialiser) {
    let format = if is_present { Native } else { Absent };
    entry.nested(&mut heads.queries, format);
    entry.nested(&mut heads.keys, format);
}

#[inline(always)]
fn evenly_spaced(heads: &mut Heads, entry: &mut Specialiser) {
    entry.evenly_spaced(&mut heads.queries);
    entry.evenly_spaced(&mut heads.keys);
}

/// Every operand has as many heads, which the compiler cannot know.
#[inline(always)]
fn counted(heads: &mut Heads, [queries, keys]: [u32; 2], entry: &mut Specialiser) {
    entry.fix(&mut heads.query_heads, queries);
    entry.fix(&mut heads.key_heads, keys);
}

impl Form<Args> for Call {
    #[inline(always)]
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        self.rows.apply(&mut args.norm, entry);
        heads(
            &mut args.x,
            !self.is_backward || self.weights != Some(Absent),
            entry,
        );
        heads(&mut args.dy, self.is_backward, entry);
        heads(&mut args.output, true, entry);
        entry.vector_format(&mut args.weights[0], self.weights);
        entry.vector_format(&mut args.weights[1], self.weights);
        entry.pair_table(&mut args.cos, self.tables);
        entry.pair_table(&mut args.sin, self.tables);
        entry.pairing(&mut args.pairing, self.in_spans, self.tables.map(|_| false));
        if self.is_dense {
            entry.fix(&mut args.weighting.offset, NO_OFFSET);
            entry.full_pairing(&mut args.pairing, [&mut args.cos, &mut args.sin]);
            evenly_spaced(&mut args.x, entry);
            evenly_spaced(&mut args.dy, entry);
            evenly_spaced(&mut args.output, entry);
            let counts = [args.output.query_heads, args.output.key_heads];
            counted(&mut args.x, counts, entry);
            counted(&mut args.dy, counts, entry);
        }
    }
}
