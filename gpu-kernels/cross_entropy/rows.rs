//! The kernels that pass over the logits.

use super::{Definition, definition::Target};
use rowfuse_rows::{
    Float, Held, Row, Rows, Scalars, Source, Spans, Stash, Team, Tiling,
    reduce::{Combine, Sum},
    softmax::Softmax,
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub definition: Definition,
    pub logits: Rows,
    pub gradient: Rows,
    pub upstream: Scalars,
    pub losses: Scalars,
    /// The forward writes it, and the backward reads it.
    pub lse: Scalars,
    pub bad_target: Scalars,
    /// Lets the backward skip the rows whose upstream gradient is 1.
    pub holds_unit_gradient: bool,
}

/// Each row's loss and, if it is wanted, its gradient.
pub fn forward<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let stash = Stash::new(&team, args.logits);
    let spans = |row| team.spans::<T>(args.logits.line(row)).of(row);
    team.start(|row| stash.prefetch(spans(row), row));

    let fetch = |row| stash.fetch(spans(row), row);
    let scalars = |row| RowScalars::load(args, row);
    team.for_each_row_with(fetch, scalars, |row, scalars| {
        let (logits, spans) = (stash.at(row), spans(row));
        let (target, scale) = scalars.target_and_scale::<T>(args);
        let softmax = team.combine(spans.fold(Softmax::IDENTITY, |softmax, span| {
            softmax.include(span.masked(args.definition.capped(&logits, span), f32::NEG_INFINITY))
        }));
        store_loss(args, &team, row, spans, &logits, softmax, target);
        if args.gradient.is_present() {
            store_gradient(args, row, spans, &logits, softmax, target, scale);
        }
    });
}

/// The gradient alone, from the log-sum-exp that the forward stored.
pub fn backward<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let stash = Stash::new(&team, args.logits);
    let spans = |row| team.spans::<T>(args.logits.line(row)).of(row);
    team.start(|_| {});

    let is_done = |upstream: Option<f32>| args.holds_unit_gradient && upstream == Some(1.0);
    if is_done(args.upstream.get_single()) {
        return;
    }
    let fetch = |row: Row| {
        let row = row.only_if(!(args.holds_unit_gradient && is_done(args.upstream.get(row))));
        stash.fetch(spans(row), row);
    };
    let scalars = |row| {
        (
            RowScalars::load(args, row),
            args.lse.get(row).unwrap_or(0.0),
        )
    };
    team.for_each_row_with(fetch, scalars, |row, (scalars, lse)| {
        // A row that is skipped still takes part in its block's reduction, with no columns.
        let row = row.only_if(!is_done(scalars.upstream));
        let (logits, spans) = (stash.at(row), spans(row));
        let (target, scale) = scalars.target_and_scale::<T>(args);
        // An f32 cannot hold both a large maximum and the logarithm of the sum, so that is taken again.
        let near = Softmax { max: lse, sum: 0.0 };
        let Sum([sum]) = team.reduce(spans, |span| {
            let terms = near.unnormalized(args.definition.capped(&logits, span));
            Sum([span.masked(terms, 0.0).sum()])
        });
        store_gradient(
            args,
            row,
            spans,
            &logits,
            Softmax { sum, ..near },
            target,
            scale,
        );
    });
}

/// What a row needs besides its logits. Nothing is computed from it until the logits are on their
/// way, since a thread stalls at the first use of a load.
struct RowScalars {
    target: Option<i64>,
    upstream: Option<f32>,
    denominator: Option<f32>,
}

impl RowScalars {
    fn load(args: &Args, row: Row) -> Self {
        Self {
            target: args.definition.targets.get(row),
            upstream: args.upstream.get(row),
            denominator: args.definition.denominator.get_single(),
        }
    }

    fn target_and_scale<T: Float>(&self, args: &Args) -> (Target, f32) {
        let scale = self.upstream.unwrap_or(1.0) / self.denominator.unwrap_or(1.0);
        (
            args.definition
                .target::<T>(&args.tiling.domain(), self.target),
            scale,
        )
    }
}

/// The thread that has the target's logit writes the loss, before it may overwrite that logit.
fn store_loss<T: Float>(
    args: &Args,
    team: &Team,
    row: Row,
    spans: Spans<T>,
    logits: &Held,
    softmax: Softmax,
    target: Target,
) {
    let definition = &args.definition;
    let below_max = |span| definition.capped(logits, span) - softmax.max;
    let Sum([spread]) = match definition.smoothing != 0.0 {
        true => team.reduce(spans, |span| {
            Sum([below_max(span).dot(definition.weights(span))])
        }),
        false => Sum::IDENTITY,
    };
    match target {
        Target::Class { index, weight } => {
            if let Some(logit) = spans.find(index, |span| definition.capped(logits, span)) {
                let loss = definition.loss(&args.tiling.domain(), softmax, weight, logit, spread);
                args.losses.set(row, loss);
            }
        }
        Target::Ignored if team.is_leader() => args.losses.set(row, 0.0),
        Target::OutOfRange if team.is_leader() => {
            args.losses.set(row, f32::NAN);
            args.bad_target.raise_bits(1);
        }
        _ => {}
    }
    if team.is_leader() {
        args.lse.set(row, softmax.max + softmax.log_sum());
    }
}

fn store_gradient<T: Float>(
    args: &Args,
    row: Row,
    spans: Spans<T>,
    logits: &Held,
    softmax: Softmax,
    target: Target,
    scale: f32,
) {
    let gradient = args
        .definition
        .gradient(&args.tiling.domain(), softmax, target, scale);
    spans.for_each(|span| {
        let logits = args.definition.capped(logits, span);
        args.gradient.line(row).store(span, gradient(span, logits));
    });
}
