//! The backward of a norm: dx, and each cluster's share of the gradients of the weight and bias.

use super::{Norm, Rounding, Statistics};
use crate::{
    device::cluster,
    element::Float,
    row::{Layout, Row, Rows, Scalars, Shape, Source, Span, Spans, Stash, Team, Totals},
    vector::Vector,
};

/// What the forward saw and measured, and the gradient of its output.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Saved {
    pub x: Rows,
    pub dy: Rows,
    pub mean: Scalars,
    pub rstd: Scalars,
    pub rounding: Rounding,
}

impl Saved {
    pub fn statistics(&self, row: Row, centred: bool) -> Statistics {
        let mean = if centred { self.mean.get(row) } else { None };
        Statistics {
            mean: mean.unwrap_or(0.0),
            rstd: self.rstd.get(row).unwrap_or(0.0),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Args {
    pub layout: Layout,
    pub saved: Saved,
    pub weight: Rows,
    pub dsum: Rows,
    pub dx: Rows,
    /// One row of f32 for each cluster, which `column_sums` then adds up.
    pub dweight_shares: Rows,
    pub dbias_shares: Rows,
    pub weight_offset: f32,
}

pub fn backward<T: Float, N: Norm>(args: &Args) {
    let team = Team::new(args.layout);
    let spans = team.spans::<T>(args.saved.dy.line(team.first_row_of_block()));
    let stashes = [args.saved.x, args.saved.dy, args.dsum].map(|rows| Stash::new(&team, rows));
    let weight = Stash::kept(&team, args.weight.vector());
    let [dweight, dbias] =
        [args.dweight_shares, args.dbias_shares].map(|to| Share::new(&team, spans, to));
    team.start(|row| {
        stashes.iter().for_each(|stash| stash.prefetch(spans, row));
        weight.prefetch(spans, row);
    });
    let fetch = |row| {
        stashes.iter().for_each(|stash| stash.fetch(spans, row));
        weight.fetch(spans, row);
    };

    for (row, statistics) in team.rows_with(fetch, |row| args.saved.statistics(row, N::CENTRED)) {
        let [x, dy, dsum] = stashes.each_ref().map(|stash| stash.at(row));
        let weight = weight.at(row);
        let normalized = |span| statistics.normalize(x.read(span));
        let weighted = |span, dy: Vector<T>| match weight.is_present() {
            true => dy * (weight.read(span) + args.weight_offset),
            false => dy,
        };

        let terms = |span| (normalized(span), weighted(span, dy.read(span)));
        let cancelled = N::cancelled(&team, spans.of(row), terms);
        for span in spans.of(row) {
            let (normalized, dy) = (normalized(span), dy.read(span));
            let gradient = weighted(span, dy) - cancelled.level;
            let dx =
                normalized.mul_add(Vector::splat(-cancelled.slope), gradient) * statistics.rstd;
            let dx = if dsum.is_present() {
                dx + dsum.read(span)
            } else {
                dx
            };
            dweight.update(span, |sum| {
                dy.mul_add(args.saved.rounding.before_weight(normalized), sum)
            });
            dbias.update(span, |sum| sum + dy);
            args.dx.line(row).store(span, dx);
        }
    }
    dweight.store(&args.layout, spans);
    dbias.store(&args.layout, spans);
}

/// A cluster's share of a sum over all rows. It does nothing if it has nowhere to go.
struct Share {
    totals: Option<Totals>,
    destination: Rows,
}

impl Share {
    fn new<T: Float>(team: &Team, spans: Spans<T>, destination: Rows) -> Self {
        let totals = Totals::new::<T>(team, destination.is_present());
        if let Some(totals) = totals {
            spans
                .into_iter()
                .for_each(|span| totals.set(span, Vector::splat(0.0)));
        }
        Self {
            totals,
            destination,
        }
    }

    fn update<T: Float>(&self, span: Span<T>, add: impl Fn(Vector<T>) -> Vector<T>) {
        if let Some(totals) = self.totals {
            totals.set(span, add(totals.get(span)));
        }
    }

    fn store<T: Float>(&self, layout: &Layout, spans: Spans<T>) {
        if let Some(totals) = self.totals
            && totals.merge(spans)
        {
            let shares = Shape::new(layout.clusters, layout.shape.columns);
            let line = self.destination.line(shares.row(cluster::index()));
            spans
                .into_iter()
                .for_each(|span| line.store(span, totals.get(span)));
        }
    }
}
