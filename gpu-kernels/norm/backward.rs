//! The backward of a norm.

use super::{
    Norm, Rounding, Statistics,
    column_sums::{self, FromRows, Sums},
};
use crate::{
    device::cluster,
    element::Float,
    reduce::Reduction,
    row::{
        Layout, Line, OwnSums, Row, Rows, ScalarStash, Scalars, Shape, Source, Span, Spans, Stash,
        Team,
    },
    vector::Vector,
};
use core::array::from_fn;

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
    /// What the grid's last blocks do in [`dx_only`], if any.
    pub sums: Sums,
    pub weight_offset: f32,
}

/// dx, and the cluster's share of dweight and dbias. A thread has the same columns in every row,
/// so it keeps their sums in registers: up to 32 for each of its `STEPS` spans.
pub fn with_sums<T: Float, N: Norm, const STEPS: usize>(args: &Args) {
    let team = Team::new(args.layout);
    let inputs = Inputs::<T>::new::<N>(&team, args, team.summing_spans(args.saved.dy));
    let zero = Shares {
        dweight: Vector::splat(0.0),
        dbias: Vector::splat(0.0),
    };
    let (mut shares, mut fringe_shares) = ([zero; STEPS], zero);

    team.start(|row| inputs.prefetch(row));
    let fetch = |row| inputs.fetch(row);
    team.for_each_row(fetch, |row| {
        let (spans, statistics) = (inputs.spans.of(row), inputs.statistics(row));
        let mut moments = N::Moments::IDENTITY;
        let mut take = |span, shares: &mut Shares<T>| {
            let normalized = statistics.normalize(inputs.x.at(row).read(span));
            let dy = inputs.dy.at(row).read(span);
            let gradient = dy * inputs.weight(row, span);
            moments = moments.combine(N::moments(normalized, gradient));
            let weighted = args.saved.rounding.before_weight(normalized);
            shares.dweight = dy.mul_add(weighted, shares.dweight);
            shares.dbias = shares.dbias + dy;
            (span, normalized, gradient)
        };
        let packed = spans.packed::<STEPS>();
        let packed: [_; STEPS] = from_fn(|step| take(packed[step], &mut shares[step]));
        let fringe = spans.fringe().map(|span| take(span, &mut fringe_shares));

        let cancelled = N::cancelled(&team, team.combine(moments));
        let store_dx = |line: Line, (span, normalized, gradient)| {
            let dx = cancelled.dx(normalized, gradient, statistics.rstd);
            line.store(span, inputs.plus_dsum(row, span, dx));
        };
        let line = args.dx.line(row);
        line.with_alignment(spans, |line| {
            (0..STEPS).for_each(|step| store_dx(line, packed[step]))
        });
        if let Some(fringe) = fringe {
            store_dx(line, fringe);
        }
    });

    let row = Shape::new(args.layout.clusters, args.layout.shape.columns).row(cluster::index());
    let store = |destination: Rows, sum: fn(Shares<T>) -> Vector<T>| {
        if destination.is_present() {
            let own = OwnSums {
                packed: shares.map(sum),
                fringe: sum(fringe_shares),
            };
            team.store_block_sums(inputs.spans, own, destination.line(row));
        }
    };
    store(args.dweight_shares, |shares| shares.dweight);
    store(args.dbias_shares, |shares| shares.dbias);
}

/// dx alone, for rows of any width. In a small problem, further blocks sum down the columns
/// meanwhile, which saves a launch.
pub fn dx_only<T: Float, N: Norm>(args: &Args) {
    let Args { sums, saved, .. } = *args;
    if sums.own_block().is_some() {
        return column_sums::from_rows::<T>(&FromRows { sums, saved });
    }
    let team = Team::new(args.layout);
    let inputs = Inputs::<T>::new::<N>(&team, args, team.spans(args.saved.dy.line(team.row(0))));

    team.start(|row| {
        inputs.prefetch(row);
        if team.is_latency_bound() {
            args.dx.line(row).prepare_for_stores(inputs.spans.of(row));
        }
    });
    let fetch = |row| inputs.fetch(row);
    team.for_each_row(fetch, |row| {
        let (spans, statistics) = (inputs.spans.recomputed().of(row), inputs.statistics(row));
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
    });
}

/// One span's sums down the rows that its thread has seen.
#[derive(Clone, Copy)]
struct Shares<T> {
    dweight: Vector<T>,
    dbias: Vector<T>,
}

struct Inputs<T> {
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
    fn new<N: Norm>(team: &Team, args: &Args, spans: Spans<T>) -> Self {
        let saved = &args.saved;
        Self {
            spans,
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
