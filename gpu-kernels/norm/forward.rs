//! The forward of a norm, in its three schedules.

use super::{
    Norm, Rounding, Statistics,
    adapters::{Inputs, Outputs},
};
use crate::fp8;
use rowfuse_rows::{
    Bands, Float, Gathered, PerColumn, Row, Rows, Scalars, Source, Spans, Stash, Team, Tiling,
};

/// What most calls use comes first, so that it takes few lines of the constant cache.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub eps: f32,
    pub weight_offset: f32,
    pub rounding: Rounding,
    /// Whether L2 should evict an FP8 y last, which a transposition then reads and lets go of.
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
    // FP8 and ragged rows are bound by instructions.
    if args.y.is_present() && !spans(team.row(0)).is_ragged() {
        team.look_ahead(|row| inputs.prefetch_rows(spans(row), row));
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
#[allow(
    clippy::needless_borrows_for_generic_args,
    reason = "the register limits were fitted with these closures borrowed"
)]
fn normalize_rows<T: Float, N: Norm>(
    team: &Team,
    args: &Args,
    inputs: &Inputs<impl Source>,
    spans: impl Fn(Row) -> Spans<T>,
    is_valid: impl Fn(Row) -> bool,
) {
    let mut outputs = Outputs::new(team, args, inputs);
    let fetch = |row| inputs.fetch(spans(row), row);
    team.for_each_row(fetch, |row| {
        let spans = spans(row).of(row);
        let x = inputs.summed(row, args.sum.format(), is_valid(row));
        let is_stashed = inputs.is_stashed(row);
        // With no stash, x and the vectors should be on their way together.
        let kept = spans.keep(|span| {
            let x = x(span);
            let [weights, biases] = if is_stashed {
                [x; 2]
            } else {
                inputs.affine(row, args).read(span)
            };
            [x, weights, biases]
        });
        let x = |span| kept.get(spans, span).map_or_else(|| x(span), |[x, ..]| x);
        let statistics = N::statistics(team, spans, &x, args.eps);

        let affine = inputs.affine(row, args);
        let parameters = |span| match kept.get(spans, span) {
            Some([_, parameters @ ..]) if !is_stashed => parameters,
            _ => affine.read(span),
        };
        // FP8 is scaled anyway, and one product can serve for both.
        let (rstd, factor) = match !args.y.is_present() && affine.is_linear() {
            true => (1.0, statistics.rstd),
            false => (statistics.rstd, 1.0),
        };
        let early = Statistics { rstd, ..statistics };
        let y = |x, parameters| affine.apply(early.normalize(x), parameters);

        // A ragged row has no registers to spare for its addresses.
        let spans = if spans.is_ragged() {
            spans.recomputed()
        } else {
            spans
        };
        outputs.store_row(row, spans, &x, parameters, y, factor);
        outputs.store_statistics(row, statistics);
    });
    outputs.finish();
}
