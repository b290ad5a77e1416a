//! A softmax over each row. The row layer makes one body serve any width, type and alignment.

use rowfuse_device::math;
use rowfuse_rows::{
    Float, ForRows, Form, Format::Native, RowForm, Rows, Source, Specialiser, Stash, Team, Tiling,
    entries, reduce::Combine, softmax::Softmax,
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub x: Rows,
    pub y: Rows,
}

pub fn softmax<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let stash = Stash::new(&team, args.x);
    let spans = |row| team.spans::<T>(args.x.line(row)).of(row);
    team.start(|row| stash.prefetch(spans(row), row));

    let fetch = |row| stash.fetch(spans(row), row);
    team.for_each_row(fetch, |row| {
        let (x, y, spans) = (stash.at(row), args.y.line(row), spans(row));
        let softmax = team.combine(spans.fold(Softmax::IDENTITY, |own, span| {
            own.include(span.masked(x.read(span), f32::NEG_INFINITY))
        }));
        let scale = math::reciprocal(softmax.sum);
        spans.for_each(|span| y.store(span, softmax.unnormalized(x.read(span)) * scale));
    });
}

/// What an entry takes for granted, so that the compiler can drop the code for all else.
impl Form<Args> for RowForm {
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        entry.tiling(&mut args.tiling, self);
        entry.format(&mut args.x, Native);
        entry.format(&mut args.y, Native);
    }
}

entries! {
    pub static SOFTMAX: Args = softmax::<T> => {
        softmax_aligned: [F32, F16, Bf16] = RowForm::ANY.aligned().one_slab().one_turn().batch(2);
        softmax_any: [F32, F16, Bf16] registers [128, 128] = RowForm::ANY;
    }
}
