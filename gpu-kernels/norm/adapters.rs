//! The variants of a norm's forward, as sources and sinks around its formula.

use super::{Rounding, Statistics, forward::Args};
use crate::fp8;
use rowfuse_rows::{
    Float, Format, Held, Line, Row, Rows, Source, Span, Spans, Stash, Team, Vector,
};

/// x, and whichever of the residual, the weight and the bias there are.
pub struct Inputs<X> {
    x: Stash<X>,
    residual: Stash<Rows>,
    weight: Stash<Line>,
    bias: Stash<Line>,
}

impl<X: Source> Inputs<X> {
    pub fn new(team: &Team, args: &Args, x: X, stash_vector: impl Fn(Line) -> Stash<Line>) -> Self {
        Self {
            x: Stash::new(team, x),
            residual: Stash::new(team, args.residual),
            weight: stash_vector(args.weight.line()),
            bias: stash_vector(args.bias.line()),
        }
    }

    pub fn prefetch<T: Float>(&self, team: &Team, args: &Args, spans: Spans<T>, row: Row) {
        self.prefetch_rows(spans, row);
        self.weight.prefetch(spans, row);
        self.bias.prefetch(spans, row);
        if team.is_latency_bound() {
            args.y.line(row).prepare_for_stores(spans.of(row));
            args.rstd.prefetch(row.only_if(team.is_leader()));
        }
    }

    pub fn prefetch_rows<T: Float>(&self, spans: Spans<T>, row: Row) {
        self.x.prefetch(spans, row);
        self.residual.prefetch(spans, row);
    }

    pub fn fetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        self.x.fetch(spans, row);
        self.residual.fetch(spans, row);
        self.weight.fetch(spans, row);
        self.bias.fetch(spans, row);
    }

    pub fn is_stashed(&self, row: Row) -> bool {
        self.x.at(row).is_on_chip()
    }

    /// The row that the norm sees: x, or `x + residual` as it is stored in `format`. It is NaN if its index is not valid.
    pub fn summed<T: Float>(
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

    #[inline(always)]
    pub fn affine<'a>(&self, row: Row, args: &'a Args) -> Affine<'a> {
        let (weight, bias) = (self.weight.at(row), self.bias.at(row));
        Affine { args, weight, bias }
    }
}

/// A span's weights and biases.
pub type Parameters<T> = [Vector<T>; 2];

/// The weight and the bias, either of which may be absent.
pub struct Affine<'a> {
    args: &'a Args,
    weight: Held,
    bias: Held,
}

impl Affine<'_> {
    #[inline(always)]
    pub fn read<T: Float>(&self, span: Span<T>) -> Parameters<T> {
        [self.weight.read(span), self.bias.read(span)]
    }

    #[inline(always)]
    pub fn apply<T: Float>(
        &self,
        normalized: Vector<T>,
        [weights, biases]: Parameters<T>,
    ) -> Vector<T> {
        let y = self.args.rounding.before_weight(normalized);
        let weights = weights + self.args.weight_offset;
        match (self.weight.is_present(), self.bias.is_present()) {
            (true, true) => y.mul_add(weights, biases),
            (true, false) => y * weights,
            (false, true) => y + biases,
            (false, false) => y,
        }
    }

    /// Whether a factor may as well come after it as before.
    pub fn is_linear(&self) -> bool {
        !self.bias.is_present() && self.args.rounding == Rounding::Single
    }
}

/// y in its own type or FP8, and whichever of its transpose, the sum and the statistics are wanted.
pub struct Outputs<'a, X> {
    team: &'a Team,
    args: &'a Args,
    y: fp8::Output,
    /// The bytes to transpose wait in x's place.
    x: &'a Stash<X>,
}

impl<'a, X: Source> Outputs<'a, X> {
    #[inline(always)]
    pub fn new(team: &'a Team, args: &'a Args, inputs: &'a Inputs<X>) -> Self {
        let (mut y, x) = (fp8::Output::new(args.y, args.fp8), &inputs.x);
        y.is_read_again = args.favours_y;
        Self { team, args, y, x }
    }

    /// It stores `y` times `factor`. A scale that depends on the whole row makes it work out `y` twice.
    #[inline(always)]
    pub fn store_row<T: Float>(
        &mut self,
        row: Row,
        spans: Spans<T>,
        x: impl Fn(Span<T>) -> Vector<T>,
        parameters: impl Fn(Span<T>) -> Parameters<T>,
        y: impl Fn(Vector<T>, Parameters<T>) -> Vector<T>,
        factor: f32,
    ) {
        let (team, args, output, stash) = (self.team, self.args, &mut self.y, self.x);
        output.factor = factor;
        output.begin_row(team, row, spans, &parameters, |span, parameters| {
            y(x(span), parameters)
        });
        // With FP8 in software it is so large that the compiler would leave it a call.
        spans.for_each_with(
            &parameters,
            #[inline(always)]
            |span, parameters| {
                let x = x(span);
                let y = y(x, parameters);
                // Before the store's branch, so that both share one conversion.
                if args.transposed.is_present() {
                    let [low, high, ..] = output.bytes(y);
                    stash.at(row).replace(span, [low, high, low, high]);
                }
                output.store(row, span, y);
                args.sum.line(row).store(span, x);
            },
        );
        args.transposed.store(team, &stash.at(row));
    }

    #[inline(always)]
    pub fn store_statistics(&self, row: Row, statistics: Statistics) {
        if self.team.is_leader() {
            self.args.mean.set(row, statistics.mean);
            self.args.rstd.set(row, statistics.rstd);
        }
    }

    #[inline(always)]
    pub fn finish(self) {
        self.y.finish(self.team);
    }
}
