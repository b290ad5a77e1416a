//! The forward of a norm, in its three schedules.

use super::{Norm, Rounding};
use crate::fp8;
use rowfuse_rows::{
    Bands, Float, Format, Gathered, Line, PerColumn, Row, Rows, Scalars, Source, Span, Spans,
    Stash, Team, Tiling, Vector,
};

/// What most calls use comes first, so that it takes few lines of the constant cache.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub eps: f32,
    pub weight_offset: f32,
    pub rounding: Rounding,
    /// Whether a tiled kernel has L2 evict x last.
    pub favours_x: bool,
    /// The same for an FP8 y, which a transposition then reads and lets go of.
    pub favours_y: bool,
    pub x: Rows,
    pub weight: PerColumn,
    pub y: Rows,
    pub rstd: Scalars,
    pub mean: Scalars,
    pub bias: PerColumn,
    pub residual: Rows,
    pub sum: Rows,
    /// The gather schedule has this in place of `x`.
    pub gathered: Gathered,
    pub fp8: fp8::Args,
    /// For a tiled launch whose blocks each have one band of rows.
    pub transposed: Bands,
}

/// A team for each row. Rows are cut to their own alignment, and the weight comes from the cache.
pub fn tiled<T: Float, N: Norm>(args: &Args) {
    let team = Team::new(args.tiling);
    let inputs = Inputs::new(&team, args, args.x, Stash::through_cache);
    let spans = |row| team.spans::<T>(args.x.line(row));
    team.start(|row| inputs.prefetch(&team, args, spans(row), row));
    if args.favours_x {
        let row = team.row(0);
        args.x.line(row).favour_in_cache(spans(row).of(row));
    }
    normalize_rows::<T, N>(&team, args, &inputs, spans, |_| true);
}

/// As `tiled`, with x at computed addresses. Those may depend on the previous kernel's output, so
/// nothing can be prefetched.
pub fn gather<T: Float, N: Norm>(args: &Args) {
    let team = Team::new(args.tiling);
    let x = args.gathered;
    let inputs = Inputs::new(&team, args, x, Stash::through_cache);
    let spans = |row| team.spans::<T>(x.line(row));
    team.start(|_| {});
    normalize_rows::<T, N>(&team, args, &inputs, spans, |row| x.has(row));
}

/// Each team takes many rows and fetches them ahead. Its spans stay the same, so it keeps the
/// weight on chip.
pub fn persistent<T: Float, N: Norm>(args: &Args) {
    let team = Team::new(args.tiling);
    let inputs = Inputs::new(&team, args, args.x, |vector| Stash::kept(&team, vector));
    let spans = team.spans::<T>(args.x.line(team.row(0)));
    team.start(|row| inputs.prefetch(&team, args, spans, row));
    normalize_rows::<T, N>(&team, args, &inputs, |_| spans.recomputed(), |_| true);
}

#[inline(always)]
fn normalize_rows<T: Float, N: Norm>(
    team: &Team,
    args: &Args,
    inputs: &Inputs<impl Source>,
    spans: impl Fn(Row) -> Spans<T>,
    is_valid: impl Fn(Row) -> bool,
) {
    let mut output = fp8::Output::new(args.y, args.fp8);
    output.is_read_again = args.favours_y;
    let fetch = |row| inputs.fetch(spans(row), row);
    team.for_each_row(fetch, |row| {
        let spans = spans(row).of(row);
        let x = inputs.summed(row, args.sum.format(), is_valid(row));
        let statistics = N::statistics(team, spans, &x, args.eps);

        let (weight, bias) = (inputs.weight.at(row), inputs.bias.at(row));
        let affine = |span| (weight.read(span), bias.read(span));
        let y = |x, (weights, biases): (Vector<T>, Vector<T>)| {
            let mut y = args.rounding.before_weight(statistics.normalize(x));
            if weight.is_present() {
                y = y * (weights + args.weight_offset);
            }
            if bias.is_present() { y + biases } else { y }
        };

        output.begin_row(team, row, spans, |span| y(x(span), affine(span)));
        // With FP8 in software it is so large that the compiler would leave it a call.
        spans.for_each_with(
            affine,
            #[inline(always)]
            |span, affine| {
                let x = x(span);
                let y = y(x, affine);
                output.store(row, span, y);
                args.sum.line(row).store(span, x);
                if args.transposed.is_present() {
                    inputs.x.at(row).replace(span, output.bytes(y));
                }
            },
        );
        args.transposed.store(team, &inputs.x.at(row));
        if team.is_leader() {
            args.mean.set(row, statistics.mean);
            args.rstd.set(row, statistics.rstd);
        }
    });
    output.finish(team);
}

struct Inputs<X> {
    x: Stash<X>,
    residual: Stash<Rows>,
    weight: Stash<Line>,
    bias: Stash<Line>,
}

impl<X: Source> Inputs<X> {
    fn new(team: &Team, args: &Args, x: X, stash_vector: impl Fn(Line) -> Stash<Line>) -> Self {
        Self {
            x: Stash::new(team, x),
            residual: Stash::new(team, args.residual),
            weight: stash_vector(args.weight.line()),
            bias: stash_vector(args.bias.line()),
        }
    }

    fn prefetch<T: Float>(&self, team: &Team, args: &Args, spans: Spans<T>, row: Row) {
        self.x.prefetch(spans, row);
        self.residual.prefetch(spans, row);
        self.weight.prefetch(spans, row);
        self.bias.prefetch(spans, row);
        if team.is_latency_bound() {
            args.y.line(row).prepare_for_stores(spans.of(row));
            args.rstd.prefetch(row.only_if(team.is_leader()));
        }
    }

    fn fetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        self.x.fetch(spans, row);
        self.residual.fetch(spans, row);
        self.weight.fetch(spans, row);
        self.bias.fetch(spans, row);
    }

    /// The row that the norm sees: x, or `x + residual` as it is stored in `format`. It is NaN if its index is not valid.
    fn summed<T: Float>(
        &self,
        row: Row,
        format: Format,
        is_valid: bool,
    ) -> impl Fn(Span<T>) -> Vector<T> {
        let (x, residual) = (self.x.at(row), self.residual.at(row));
        move |span| {
            let x = if is_valid {
                x.read(span)
            } else {
                Vector::splat(f32::NAN)
            };
            if !residual.is_present() {
                return x;
            }
            let sum = x + residual.read(span);
            if format == Format::Wide {
                sum
            } else {
                sum.rounded()
            }
        }
    }
}
