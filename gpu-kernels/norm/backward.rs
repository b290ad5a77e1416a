//! The backward of a norm.

use super::{
    Norm, Rounding, Statistics,
    column_sums::{self, FromRows, Sums},
};
use core::{array::from_fn, convert::identity};
use rowfuse_rows::{
    Float, Line, OwnSums, Partials, PerColumn, Row, Rows, ScalarStash, Scalars, Source, Span,
    Spans, Stash, Team, Tiling, Vector, reduce::Combine,
};

/// What the forward saw and measured, and the gradient of its output.
#[derive(Clone, Copy)]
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
    pub tiling: Tiling,
    pub saved: Saved,
    pub weight: PerColumn,
    pub dsum: Rows,
    pub dx: Rows,
    pub rounded_dx: Rows,
    /// `column_sums` then adds these up.
    pub dweight_partials: Partials,
    pub dbias_partials: Partials,
    /// What the grid's last blocks do in [`dx_only`], if any.
    pub sums: Sums,
    pub weight_offset: f32,
}

/// dx, and the cluster's part of dweight and dbias. A thread has the same columns in every row,
/// so it keeps their sums in registers: up to 32 for each of its `STEPS` spans.
pub fn with_sums<T: Float, N: Norm, const STEPS: usize>(args: &Args) {
    let team = Team::new(args.tiling);
    let inputs = Inputs::<T>::new::<N>(&team, args, team.summing_spans(args.saved.dy));
    let zero = Terms {
        dweight: Vector::splat(0.0),
        dbias: Vector::splat(0.0),
    };
    let (mut sums, mut fringe_sums) = ([zero; STEPS], zero);

    team.start(|row| inputs.prefetch(row));
    let fetch = |row| inputs.fetch(row);
    team.for_each_row(fetch, |row| {
        let (spans, statistics) = (inputs.spans.of(row), inputs.statistics(row));
        let mut moments = N::Moments::IDENTITY;
        let mut take = |span, sums: &mut Terms<T>| {
            let normalized = statistics.normalize(inputs.x.at(row).read(span));
            let dy = inputs.dy.at(row).read(span);
            let gradient = dy * inputs.weight(row, span);
            moments = moments.combine(N::moments(normalized, gradient));
            let weighted = args.saved.rounding.before_weight(normalized);
            sums.dweight = dy.mul_add(weighted, sums.dweight);
            sums.dbias = sums.dbias + dy;
            (span, normalized, gradient)
        };
        let packed = spans.packed::<STEPS>();
        let packed: [_; STEPS] = from_fn(|step| take(packed[step], &mut sums[step]));
        let fringe = spans.fringe().map(|span| take(span, &mut fringe_sums));

        let cancelled = N::cancelled(&team, team.combine(moments));
        let store_dx = |line: Line, (span, normalized, gradient)| {
            let dx = cancelled.dx(normalized, gradient, statistics.rstd);
            let dx = inputs.plus_dsum(row, span, dx);
            line.store(span, dx);
            args.rounded_dx.line(row).store(span, dx);
        };
        let line = args.dx.line(row);
        line.with_alignment(spans, |line| {
            (0..STEPS).for_each(|step| store_dx(line, packed[step]))
        });
        if let Some(fringe) = fringe {
            store_dx(line, fringe);
        }
    });

    let store = |partials, sum: fn(Terms<T>) -> Vector<T>| {
        let own = OwnSums {
            packed: sums.map(sum),
            fringe: sum(fringe_sums),
        };
        team.store_block_sums(inputs.spans, own, partials);
    };
    store(args.dweight_partials, |sums| sums.dweight);
    store(args.dbias_partials, |sums| sums.dbias);
}

/// dx alone, for rows of any width. In a small problem, further blocks sum down the columns
/// meanwhile, which saves a launch.
pub fn dx_only<T: Float, N: Norm>(args: &Args) {
    let Args { sums, saved, .. } = *args;
    if sums.strips.has_this_block() {
        return column_sums::from_rows::<T>(&FromRows { sums, saved });
    }
    let team = Team::new(args.tiling);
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
        let read = identity(
            #[inline(always)]
            |span| {
                let (x, dy) = (inputs.x.at(row).read(span), inputs.dy.at(row).read(span));
                [statistics.normalize(x), dy * inputs.weight(row, span)]
            },
        );
        let kept = spans.keep(read);
        let read = identity(
            #[inline(always)]
            |span| kept.get(spans, span).unwrap_or_else(|| read(span)),
        );

        let moments = team.reduce(spans, |span| {
            let [normalized, gradient] = read(span);
            N::moments(normalized, gradient)
        });
        let cancelled = N::cancelled(&team, moments);
        spans.for_each(|span| {
            let [normalized, gradient] = read(span);
            let dx = cancelled.dx(normalized, gradient, statistics.rstd);
            let dx = inputs.plus_dsum(row, span, dx);
            args.dx.line(row).store(span, dx);
            args.rounded_dx.line(row).store(span, dx);
        });
    });
}

/// One span's sums down the rows that its thread has seen.
#[derive(Clone, Copy)]
struct Terms<T> {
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
            weight: Stash::kept(team, args.weight.line()),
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
