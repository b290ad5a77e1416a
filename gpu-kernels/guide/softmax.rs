//! A softmax over each row, made of the library's layers alone.

use crate::{
    device::math,
    element::Float,
    reduce::Reduction,
    row::{Format::Native, Layout, Rows, Source, Stash, Team},
    softmax::Softmax,
};

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Args {
    pub layout: Layout,
    pub x: Rows,
    pub y: Rows,
}

pub fn softmax<T: Float>(args: &Args) {
    let team = Team::new(args.layout);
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

/// Pins.
impl Args {
    /// What holds for every call: x and y have the element type.
    pub(super) fn any(self) -> Self {
        Self {
            layout: self.layout.any(),
            x: self.x.stored_as(Native),
            y: self.y.stored_as(Native),
        }
    }

    /// Aligned rows on chip, with a team for each, whose threads take two spans at a time.
    pub(super) fn aligned(self) -> Self {
        Self {
            layout: self.layout.aligned().one_slab().one_turn().batch(2),
            ..self
        }
    }
}
