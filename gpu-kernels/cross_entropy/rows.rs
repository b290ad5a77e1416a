//! The kernels that pass over the logits.

use super::{Definition, Summaries, definition::Target};
use rowfuse_rows::{
    Float, Held, Loaded, Number, Row, Rows, Scalars, Source, Spans, Stash, Team, Tiling, Vector,
    reduce::{Combine, Sum},
    softmax::Picked,
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub definition: Definition,
    pub logits: Rows,
    pub gradient: Rows,
    /// A call has at most one of these two.
    pub upstream: Number,
    pub upstream_of_rows: Scalars,
    pub losses: Scalars,
    /// The forward writes it, and the backward reads it.
    pub lse: Scalars,
    /// Only for a shard of the classes.
    pub summaries: Summaries,
    pub bad_target: Scalars,
    pub upstream_seen: Scalars,
    /// The upstream gradient of a call that is given none.
    pub expected_upstream: f32,
    /// Lets the backward skip the rows whose upstream gradient is that one.
    pub holds_gradient: bool,
    /// Whether `losses` are results, and not the terms of one.
    pub divides_rows: bool,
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
        let logits = Logits::new(args, row, stash.at(row), spans(row), &scalars);
        let softmax = logits.softmax(&team);
        let spread = logits.spread(&team, softmax);
        match args.summaries.is_present() {
            true => logits.store_summary(&team, softmax, spread),
            false => logits.store_loss(&team, softmax, spread),
        }
        if args.gradient.is_present() {
            logits.store_gradient(softmax, scalars.scale::<T>(args));
        }
    });
}

/// The gradient alone.
pub fn backward<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let stash = Stash::new(&team, args.logits);
    let spans = |row| team.spans::<T>(args.logits.line(row)).of(row);
    // One that may have nothing to do reads nothing ahead.
    team.start(|row| stash.prefetch(spans(row), row.only_if(!args.holds_gradient)));

    let is_done = |upstream| args.holds_gradient && upstream == Some(args.expected_upstream);
    if args.holds_gradient || args.upstream_seen.is_present() {
        let upstream = args.upstream.load().value::<T>();
        if let Some(upstream) = upstream.filter(|it| *it != args.expected_upstream)
            && team.is_leader()
            && team.row(0).index() == 0
        {
            args.upstream_seen.set_single(upstream);
        }
        if is_done(upstream) {
            return;
        }
    }
    let is_skipped = |row| args.holds_gradient && is_done(args.upstream_of_rows.get(row));
    let fetch = |row: Row| stash.fetch(spans(row), row.only_if(!is_skipped(row)));
    let scalars = |row| {
        (
            RowScalars::load(args, row),
            args.lse.get(row).unwrap_or(0.0),
            (args.summaries).load(row, args.definition.class_weights.is_present()),
        )
    };
    team.for_each_row_with(fetch, scalars, |row, (scalars, lse, whole)| {
        // A row that is skipped still takes part in its block's reduction, with no columns.
        let row = row.only_if(!is_done(scalars.upstream_of_row));
        let mut logits = Logits::new(args, row, stash.at(row), spans(row), &scalars);
        let softmax = match args.holds_gradient {
            // The forward's own arithmetic, so that the bits do not depend on who wrote them.
            true => logits.softmax(&team),
            false if args.summaries.is_present() => {
                if let Target::Class { weight, .. } = &mut logits.target {
                    *weight = whole.target_weight;
                }
                whole.softmax(lse)
            }
            false => logits.softmax_near(&team, lse),
        };
        logits.store_gradient(softmax, scalars.scale::<T>(args));
    });
}

/// What a row needs besides its logits. Nothing is computed from it until the logits are on their
/// way, since a thread stalls at the first use of a load.
struct RowScalars {
    target: Option<i64>,
    upstream_of_row: Option<f32>,
    upstream: Loaded,
    denominator: Loaded,
}

impl RowScalars {
    fn load(args: &Args, row: Row) -> Self {
        Self {
            target: args.definition.targets.get(row),
            upstream_of_row: args.upstream_of_rows.get(row),
            upstream: args.upstream.load(),
            denominator: args.definition.denominator.load(),
        }
    }

    fn scale<T: Float>(&self, args: &Args) -> f32 {
        let upstream = self.upstream_of_row.or(self.upstream.value::<T>());
        upstream.unwrap_or(args.expected_upstream) / self.denominator.value::<T>().unwrap_or(1.0)
    }
}

/// One thread's part of a row.
struct Logits<'a, T> {
    args: &'a Args,
    row: Row,
    held: Held,
    spans: Spans<T>,
    target: Target,
    denominator: Loaded,
}

impl<'a, T: Float> Logits<'a, T> {
    fn new(args: &'a Args, row: Row, held: Held, spans: Spans<T>, scalars: &RowScalars) -> Self {
        let target = (args.definition).target::<T>(&args.tiling.domain(), scalars.target);
        Self {
            args,
            row,
            held,
            spans,
            target,
            denominator: scalars.denominator,
        }
    }

    fn capped(&self, logits: Vector<T>) -> Vector<T> {
        self.args.definition.softcap.apply(logits)
    }

    fn softmax(&self, team: &Team) -> Picked {
        let take = |span| self.held.take(span);
        team.combine(
            self.spans
                .fold_with(take, Picked::IDENTITY, |own, span, logits| {
                    own.include(span, self.target.column(), self.capped(logits.open()))
                }),
        )
    }

    /// An f32 cannot hold both a large maximum and the logarithm of the sum, so that is taken again.
    fn softmax_near(&self, team: &Team, lse: f32) -> Picked {
        let (take, near) = (
            |span| self.held.take(span),
            Picked {
                max: lse,
                ..Picked::IDENTITY
            },
        );
        let own = self.spans.fold_with(take, near, |own, span, logits| {
            own.add(
                span,
                self.target.column(),
                near.unnormalized(self.capped(logits.open())),
            )
        });
        let Sum([own, others]) = team.combine(Sum([own.own, own.others]));
        Picked {
            own,
            others,
            ..near
        }
    }

    /// The weighted sum of `logit - max`, if the loss is smoothed.
    fn spread(&self, team: &Team, softmax: Picked) -> f32 {
        let definition = &self.args.definition;
        let capped = |span| self.capped(self.held.read(span));
        let Sum([spread]) = match definition.smoothing != 0.0 {
            true => team.reduce(self.spans, |span| {
                Sum([definition.weighted_sum(span, capped(span) - softmax.max)])
            }),
            false => Sum::IDENTITY,
        };
        spread
    }

    fn find(&self, column: u32) -> Option<f32> {
        (self.spans).find(column, |span| self.capped(self.held.read(span)))
    }

    /// The thread that has the target's logit writes the loss, before it may overwrite that logit.
    fn store_loss(&self, team: &Team, softmax: Picked, spread: f32) {
        let (args, row, definition) = (self.args, self.row, &self.args.definition);
        // A sum of the rows is divided as a whole.
        let divided = |loss| match args.divides_rows {
            true => loss / self.denominator.value::<T>().unwrap_or(1.0),
            false => loss,
        };
        match self.target {
            Target::Class { index, weight } => {
                if let Some(logit) = self.find(index) {
                    let loss = definition.loss(softmax, weight, logit, spread);
                    args.losses.set(row, divided(loss));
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

    /// A shard's part of the row. What it does not have is 0, so that the shards' parts add up.
    fn store_summary(&self, team: &Team, softmax: Picked, spread: f32) {
        let (args, row, definition) = (self.args, self.row, &self.args.definition);
        match self.target {
            Target::Class { index, weight } if index < args.tiling.domain().columns() => {
                if let Some(logit) = self.find(index) {
                    args.summaries.set_target(row, logit, weight);
                }
            }
            Target::OutOfRange if team.is_leader() => {
                args.summaries.set_target(row, f32::NAN, 0.0);
                args.bad_target.raise_bits(1);
            }
            _ if team.is_leader() => args.summaries.set_target(row, 0.0, 0.0),
            _ => {}
        }
        if team.is_leader() {
            let if_class = |value| match self.target {
                Target::Class { .. } => value,
                _ => 0.0,
            };
            let on_each = definition.smoothing / definition.classes.count as f32;
            args.lse.set(row, if_class(softmax.max));
            args.summaries.others.set(row, if_class(softmax.others));
            args.losses.set(row, if_class(-spread * on_each));
        }
    }

    fn store_gradient(&self, softmax: Picked, scale: f32) {
        let (definition, line) = (&self.args.definition, self.args.gradient.line(self.row));
        if let Target::Ignored = self.target {
            return self
                .spans
                .for_each(|span| line.store(span, Vector::splat(0.0)));
        }
        let gradient = definition.gradient(softmax, self.target, scale);
        let take = |span| self.held.take(span);
        (self.spans).for_each_with(take, |span, logits| {
            line.store(span, gradient(span, self.capped(logits.open())))
        });
    }
}
