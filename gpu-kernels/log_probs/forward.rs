//! One read of the logits gives all three results.

use super::{
    Args,
    measures::{Distribution, Rivals},
};
use rowfuse_rows::{Float, Source, Stash, Team, reduce::Combine};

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
                let own = own.include(span, column, args.scores(logits), args.score::<T>(all));
                (own, rivals.combine(Rivals { all, earlier }))
            });
            let (distribution, rivals) = (team.combine(own), team.combine(rivals));

            let (peak, log_sum) = (distribution.softmax.max, distribution.softmax.log_sum());
            // The thread that has the target's logit writes the results.
            let results = match class {
                Ok(class) => spans(row)
                    .find(class, |span| take(span).open())
                    .map(|logit| {
                        let log_prob = args.score::<T>(logit) - peak - log_sum;
                        let is_top1 =
                            logit == rivals.all && logit > rivals.earlier && !log_prob.is_nan();
                        (log_prob, distribution.entropy(), is_top1)
                    }),
                Err(value) => team.is_leader().then_some((value, value, false)),
            };
            if let Some((log_prob, entropy, is_top1)) = results {
                args.log_prob.set(row, log_prob);
                args.entropy.set(row, entropy);
                args.is_top1.set_flag(row, is_top1);
                args.peak.set(row, peak);
                args.log_sum.set(row, log_sum);
            }
        },
    );
}
