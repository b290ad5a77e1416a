//! The backward of a norm.

use super::{Norm, Rounding, Statistics};
use crate::{
    device::cluster,
    element::Float,
    reduce::Reduction,
    row::{
        Layout, Line, Row, Rows, ScalarStash, Scalars, Shape, Source, Span, Spans, Stash, Team,
        Totals,
    },
    vector::Vector,
};
use core::array::from_fn;

/// The spans of a thread in [`with_sums`]. Each costs it up to 32 registers.
pub const STEPS: usize = 2;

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

#[derive(Clone, Copy)]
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

/// dx, and the cluster's share of dweight and dbias. A thread has the same columns in every row,
/// so it keeps their sums in registers.
pub fn with_sums<T: Float, N: Norm>(args: &Args) {
    let team = Team::new(args.layout);
    let inputs = Inputs::<T>::new::<N>(&team, args);
    let totals = Totals::<STEPS>::new(&team);
    let [mut dweight, mut dbias] = [[Vector::splat(0.0); STEPS]; 2];

    team.start(|row| inputs.prefetch(row));
    for row in team.rows(|row| inputs.fetch(row)) {
        let (spans, statistics) = (
            inputs.spans.of(row).to_array::<STEPS>(),
            inputs.statistics(row),
        );

        let normalized = spans.map(|span| statistics.normalize(inputs.x.at(row).read(span)));
        let dy = spans.map(|span| inputs.dy.at(row).read(span));
        let gradient: [_; STEPS] = from_fn(|step| dy[step] * inputs.weight(row, spans[step]));

        let mut moments = N::Moments::IDENTITY;
        for step in 0..STEPS {
            moments = moments.combine(N::moments(normalized[step], gradient[step]));
            let weighted = args.saved.rounding.before_weight(normalized[step]);
            dweight[step] = dy[step].mul_add(weighted, dweight[step]);
            dbias[step] = dbias[step] + dy[step];
        }
        let cancelled = N::cancelled(&team, team.combine(moments));
        for step in 0..STEPS {
            let dx = cancelled.dx(normalized[step], gradient[step], statistics.rstd);
            args.dx
                .line(row)
                .store(spans[step], inputs.plus_dsum(row, spans[step], dx));
        }
    }
    store_share(
        &args.layout,
        &totals,
        inputs.spans,
        dweight,
        args.dweight_shares,
    );
    store_share(
        &args.layout,
        &totals,
        inputs.spans,
        dbias,
        args.dbias_shares,
    );
}

/// dx alone, for rows of any width.
pub fn dx_only<T: Float, N: Norm>(args: &Args) {
    let team = Team::new(args.layout);
    let inputs = Inputs::<T>::new::<N>(&team, args);

    team.start(|row| inputs.prefetch(row));
    for row in team.rows(|row| inputs.fetch(row)) {
        let (spans, statistics) = (inputs.spans.of(row), inputs.statistics(row));
        let normalized = |span| statistics.normalize(inputs.x.at(row).read(span));
        let gradient = |span| inputs.dy.at(row).read(span) * inputs.weight(row, span);

        let moments = team.reduce(spans, |span| N::moments(normalized(span), gradient(span)));
        let cancelled = N::cancelled(&team, moments);
        spans.for_each(|span| {
            let dx = cancelled.dx(normalized(span), gradient(span), statistics.rstd);
            args.dx
                .line(row)
                .store(span, inputs.plus_dsum(row, span, dx));
        });
    }
}

/// Adds up the sums of the block's teams, and stores them in the cluster's row of `shares`.
fn store_share<T: Float>(
    layout: &Layout,
    totals: &Totals<STEPS>,
    spans: Spans<T>,
    sums: [Vector<T>; STEPS],
    shares: Rows,
) {
    if shares.is_present()
        && let Some(sums) = totals.merge(sums)
    {
        let row = Shape::new(layout.clusters, layout.shape.columns).row(cluster::index());
        let spans = spans.to_array::<STEPS>();
        (0..STEPS).for_each(|step| shares.line(row).store(spans[step], sums[step]));
    }
}

struct Inputs<T> {
    /// The same for all the teams of a block, so that their sums line up.
    spans: Spans<T>,
    x: Stash<Rows>,
    dy: Stash<Rows>,
    dsum: Stash<Rows>,
    weight: Stash<Line>,
    weight_offset: f32,
    mean: ScalarStash,
    rstd: ScalarStash,
}

impl<T: Float> Inputs<T> {
    fn new<N: Norm>(team: &Team, args: &Args) -> Self {
        let saved = &args.saved;
        Self {
            spans: team.spans(saved.dy.line(team.first_row_of_block())),
            x: Stash::new(team, saved.x),
            dy: Stash::new(team, saved.dy),
            dsum: Stash::new(team, args.dsum),
            weight: Stash::kept(team, args.weight.vector()),
            weight_offset: args.weight_offset,
            mean: ScalarStash::new(
                team,
                if N::CENTRED {
                    saved.mean
                } else {
                    Scalars::ABSENT
                },
            ),
            rstd: ScalarStash::new(team, saved.rstd),
        }
    }

    fn prefetch(&self, row: Row) {
        self.x.prefetch(self.spans, row);
        self.dy.prefetch(self.spans, row);
        self.dsum.prefetch(self.spans, row);
        self.weight.prefetch(self.spans, row);
        self.mean.prefetch(row);
        self.rstd.prefetch(row);
    }

    fn fetch(&self, row: Row) {
        self.mean.fetch(row);
        self.rstd.fetch(row);
        self.x.fetch(self.spans, row);
        self.dy.fetch(self.spans, row);
        self.dsum.fetch(self.spans, row);
        self.weight.fetch(self.spans, row);
    }

    fn statistics(&self, row: Row) -> Statistics {
        Statistics {
            mean: self.mean.get(row),
            rstd: self.rstd.get(row),
        }
    }

    fn weight(&self, row: Row, span: Span<T>) -> Vector<T> {
        match self.weight.at(row) {
            weight if weight.is_present() => weight.read(span) + self.weight_offset,
            _ => Vector::splat(1.0),
        }
    }

    fn plus_dsum(&self, row: Row, span: Span<T>, dx: Vector<T>) -> Vector<T> {
        match self.dsum.at(row) {
            dsum if dsum.is_present() => dx + dsum.read(span),
            _ => dx,
        }
    }
}
