//! The backward of a norm that is fused with something else, such as a gate or a rotation.
//!
//! An operation says in [`Fused`] what it reads and writes for one span. That gives it three kernels:
//! one that keeps two sums down the columns, and for any other plan one for dx and one for the sums.

use crate::norm::{Norm, Statistics};
use core::{array::from_fn, convert::identity};
use rowfuse_device::hint::rarely;
use rowfuse_rows::{
    Float, Form, OwnSums, Partials, PerSection, Room, Row, RowForm, ScalarStash, Scalars, Sections,
    Source, Span, Spans, Specialiser, Stash, Strips, Team, Tiling, Vector, entries,
    reduce::Combine,
};

/// The spans of a thread that keeps its sums.
pub const SUMMING_STEPS: usize = 2;

/// Its problem has fixed its columns, so a thread has the same spans in every row.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub mean: Scalars,
    pub rstd: Scalars,
    pub sums: Sums,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sums {
    pub sections: Sections,
    pub partials: [Partials; 2],
    pub strips: Strips,
    pub outputs: [PerSection; 2],
}

/// What a span contributes.
#[derive(Clone, Copy)]
pub struct Seen<T> {
    pub normalized: Vector<T>,
    /// That of `normalized`. It is 0 outside the row.
    pub gradient: Vector<T>,
    /// Of the two sums.
    pub terms: [Vector<T>; 2],
}

/// The operands of one operation, in their stashes.
pub trait Fused<T: Float> {
    type Norm: Norm;

    fn spans(&self, team: &Team) -> Spans<T>;
    fn prefetch(&self, spans: Spans<T>, row: Row);
    fn fetch(&self, spans: Spans<T>, row: Row);
    fn see(&self, row: Row, span: Span<T>, statistics: Statistics) -> Seen<T>;
    /// Whether a row's terms go into each of the two sums.
    fn counts(&self, _: Row) -> [bool; 2] {
        [true; 2]
    }
    /// `dx` is the gradient of what was normalised.
    fn store(&self, row: Row, span: Span<T>, normalized: Vector<T>, dx: Vector<T>);
}

/// Which kernel is running, and so where an operand can be held.
#[derive(Clone, Copy)]
pub enum Pass<'a> {
    WithSums(&'a Team),
    Dx(&'a Team),
    Sums,
}

impl<'a> Pass<'a> {
    pub fn team(self) -> Option<&'a Team> {
        match self {
            Self::WithSums(team) | Self::Dx(team) => Some(team),
            Self::Sums => None,
        }
    }

    /// Only a team that keeps its sums stays in one section, and so can keep that section's row.
    pub fn stash<S: Source>(self, source: S, room: Room) -> Stash<S> {
        match self {
            Self::WithSums(team) => Stash::with_room(team, source, room),
            Self::Dx(team) if room == Room::Kept => Stash::with_room(team, source, Room::None),
            Self::Dx(team) => Stash::with_room(team, source, room),
            Self::Sums => Stash::through_cache(source),
        }
    }
}

#[inline(always)]
pub fn with_sums<T: Float, F: Fused<T>>(args: &Args, make: impl FnOnce(Pass) -> F) {
    let team = Team::in_sections(args.tiling, args.sums.sections);
    let rows = Rows::new(&team, args, make(Pass::WithSums(&team)));
    let zeros = [Vector::splat(0.0); 2];
    let (mut sums, mut fringe_sums) = ([zeros; SUMMING_STEPS], zeros);

    rows.for_each(
        #[inline(always)]
        |row, spans, statistics| {
            let mut moments = <F::Norm as Norm>::Moments::IDENTITY;
            let mut take = identity(
                #[inline(always)]
                |span, sums: &mut [Vector<T>; 2]| {
                    let seen = rows.fused.see(row, span, statistics);
                    moments = moments.combine(F::Norm::moments(seen.normalized, seen.gradient));
                    *sums = added(*sums, seen.terms, rows.fused.counts(row));
                    (span, seen)
                },
            );
            let [first, second] = spans.packed::<SUMMING_STEPS>();
            let packed = [take(first, &mut sums[0]), take(second, &mut sums[1])];
            let fringe = spans.fringe().map(
                #[inline(always)]
                |span| take(span, &mut fringe_sums),
            );

            let cancelled = F::Norm::cancelled(&team, team.combine(moments));
            let store = identity(
                #[inline(always)]
                |(span, seen): (Span<T>, Seen<T>)| {
                    let dx = cancelled.dx(seen.normalized, seen.gradient, statistics.rstd);
                    rows.fused.store(row, span, seen.normalized, dx);
                },
            );
            store(packed[0]);
            store(packed[1]);
            if let Some(fringe) = fringe {
                store(fringe);
            }
        },
    );

    let store = |index: usize| {
        let own = OwnSums {
            packed: sums.map(|sums| sums[index]),
            fringe: fringe_sums[index],
        };
        team.store_block_sums(rows.spans, own, args.sums.partials[index]);
    };
    store(0);
    store(1);
}

#[inline(always)]
pub fn dx<T: Float, F: Fused<T>>(args: &Args, make: impl FnOnce(Pass) -> F) {
    let team = Team::new(args.tiling);
    let rows = Rows::new(&team, args, make(Pass::Dx(&team)));
    rows.for_each(
        #[inline(always)]
        |row, spans, statistics| {
            let (spans, mut moments) = (spans.recomputed(), <F::Norm as Norm>::Moments::IDENTITY);
            spans.for_each(
                #[inline(always)]
                |span| {
                    let seen = rows.fused.see(row, span, statistics);
                    moments = moments.combine(F::Norm::moments(seen.normalized, seen.gradient));
                },
            );
            let cancelled = F::Norm::cancelled(&team, team.combine(moments));
            spans.for_each(
                #[inline(always)]
                |span| {
                    let seen = rows.fused.see(row, span, statistics);
                    let dx = cancelled.dx(seen.normalized, seen.gradient, statistics.rstd);
                    rows.fused.store(row, span, seen.normalized, dx);
                },
            );
        },
    );
}

/// The sums alone. It reads the rows for itself.
#[inline(always)]
pub fn sums<T: Float, F: Fused<T>>(args: &Args, make: impl FnOnce(Pass) -> F) {
    let (fused, sums) = (make(Pass::Sums), args.sums);
    sums.sections.sum_rows(
        sums.strips,
        sums.outputs,
        #[inline(always)]
        |row, span| {
            let [mean, rstd] = [args.mean, args.rstd].map(|it| it.get(row).unwrap_or(0.0));
            let terms = fused.see(row, span, Statistics { mean, rstd }).terms;
            added([Vector::splat(-0.0); 2], terms, fused.counts(row))
        },
    );
}

#[inline(always)]
fn added<T: Float>(
    sums: [Vector<T>; 2],
    terms: [Vector<T>; 2],
    counts: [bool; 2],
) -> [Vector<T>; 2] {
    from_fn(|at| match counts[at] {
        true => {
            // A branch that whole warps take costs less than a choice in each lane.
            rarely();
            sums[at] + terms[at]
        }
        false => sums[at],
    })
}

/// Adds up what the clusters of [`with_sums`] left.
fn from_partials<T: Float>(sums: &Sums) {
    (sums.sections).sum_partials::<T>(sums.strips, sums.partials, sums.outputs);
}

/// A team's rows, with their statistics.
struct Rows<'a, T, F> {
    team: &'a Team,
    fused: F,
    spans: Spans<T>,
    statistics: [ScalarStash; 2],
}

impl<'a, T: Float, F: Fused<T>> Rows<'a, T, F> {
    #[inline(always)]
    fn new(team: &'a Team, args: &Args, fused: F) -> Self {
        let mean = if F::Norm::CENTRED {
            args.mean
        } else {
            Scalars::ABSENT
        };
        Self {
            team,
            spans: fused.spans(team),
            fused,
            statistics: [
                ScalarStash::new(team, mean),
                ScalarStash::new(team, args.rstd),
            ],
        }
    }

    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(Row, Spans<T>, Statistics)) {
        let [mean, rstd] = &self.statistics;
        self.team.start(|row| {
            self.fused.prefetch(self.spans, row);
            mean.prefetch(row);
            rstd.prefetch(row);
        });
        self.team.for_each_row(
            #[inline(always)]
            |row| {
                mean.fetch(row);
                rstd.fetch(row);
                self.fused.fetch(self.spans, row);
            },
            #[inline(always)]
            |row| {
                let (mean, rstd) = (mean.get(row), rstd.get(row));
                visit(row, self.spans.of(row), Statistics { mean, rstd })
            },
        );
    }
}

impl Form<Args> for RowForm {
    #[inline(always)]
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        entry.tiling(&mut args.tiling, self);
        entry.strips(&mut args.sums.strips, None, false);
    }
}

struct Aligned(bool);

impl Form<Sums> for Aligned {
    #[inline(always)]
    fn apply(self, sums: &mut Sums, entry: &mut Specialiser) {
        entry.strips(&mut sums.strips, Some(self.0), false);
    }
}

entries! {
    pub static SUM_PARTIALS: Sums = from_partials::<T> => {
        sum_sections_aligned: [F32, F16, Bf16] = Aligned(true);
        sum_sections: [F32, F16, Bf16] registers [128, 128] = Aligned(false);
    }
}
