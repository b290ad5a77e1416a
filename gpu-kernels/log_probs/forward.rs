//! One read of the logits gives all three results.

use super::{
    Args,
    measures::{Distribution, Rivals},
};
use rowfuse_rows::{Float, Row, Source, Stash, Team, reduce::Combine};

pub fn forward<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let stash = Stash::new(&team, args.logits);
    let spans = |row| team.spans::<T>(args.logits.line(row)).of(row);
    team.start(|row| stash.prefetch(spans(row), row));

    let fetch = |row| stash.fetch(spans(row), row);
    team.for_each_row_with(
        fetch,
        |row| args.targets.get(row),
        |row, target| {
            let (take, class) = (|span| stash.at(row).take(span), args.class(target));
            let column = class.unwrap_or(u32::MAX);
            let start = (Distribution::IDENTITY, Rivals::IDENTITY);
            let (own, rivals) = spans(row).fold_with(take, start, |(own, rivals), span, logits| {
                let logits = logits.open();
                let (all, earlier) = (span.max_of(logits), span.max_left_of(column, logits));
                let scores = args.scores(logits);
                let max = if args.softcap.is_present() {
                    span.max_of(scores)
                } else {
                    all * args.inverse_temperature
                };
                let own = own.include(span, column, scores, max);
                (own, rivals.combine(Rivals { all, earlier }))
            });
            let (distribution, rivals) = (team.combine(own), team.combine(rivals));

            // The thread that has the target's logit writes the results, if any thread has it.
            let own = match class {
                Ok(class) if class < args.tiling.domain().columns() => {
                    let Some(logit) = spans(row).find(class, |span| take(span).open()) else {
                        return;
                    };
                    let score = spans(row).find(class, |span| args.scores(take(span).open()));
                    let is_top1 = logit == rivals.all && logit > rivals.earlier;
                    (score.unwrap_or(f32::NAN), is_top1)
                }
                _ if team.is_leader() => (class.err().unwrap_or(0.0), false),
                _ => return,
            };
            args.top_logit.set(row, rivals.all);
            store(args, row, distribution, class.is_ok(), own);
        },
    );
}

/// The `score` of a row that has no class stands for its results.
fn store(
    args: &Args,
    row: Row,
    found: Distribution,
    has_class: bool,
    (score, is_top1): (f32, bool),
) {
    let (mut peak, mut log_sum) = (found.softmax.max, found.softmax.log_sum());
    let (mut log_prob, mut entropy) = match has_class {
        true => (score - peak - log_sum, found.entropy()),
        false => (score, score),
    };
    if args.others.is_present() {
        // What a shard does not have is 0, so that the shards' parts add up.
        let if_class = |value| if has_class { value } else { 0.0 };
        (log_prob, peak, log_sum) = (score, if_class(peak), if_class(log_sum));
        if found.softmax.sum() == 0.0 && has_class {
            entropy = 0.0;
        }
        args.others.set(row, if_class(found.softmax.others));
    }
    args.log_prob.set(row, log_prob);
    args.entropy.set(row, entropy);
    args.is_top1.set_flag(row, is_top1 && !log_prob.is_nan());
    args.peak.set(row, peak);
    args.log_sum.set(row, log_sum);
}
