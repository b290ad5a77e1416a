//! A softmax over each row, made of the library's layers alone.

use rowfuse_device::math;
use rowfuse_rows::{
    Float, Form, Format::Native, RowForm, Rows, Source, Specialiser, Stash, Team, Tiling,
    reduce::Combine, softmax::Softmax,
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

impl Form<Args> for RowForm {
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        entry.tiling(&mut args.tiling, self);
        entry.format(&mut args.x, Native);
        entry.format(&mut args.y, Native);
    }
}
