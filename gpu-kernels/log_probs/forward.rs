//! One read of the logits gives all three results.

use super::{
    Args,
    measures::{Distribution, Part},
};
use rowfuse_rows::{Float, Row, Source, Stash, Team};

pub fn forward<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let stash = Stash::new(&team, args.logits);
    let spans = |row| team.spans::<T>(args.logits.line(row)).of(row);
    team.start(|row| stash.prefetch(spans(row), row));

    let fetch = |row| stash.fetch(spans(row), row);
    team.for_each_row_with(
        fetch,
        |row| args.targets.get(row),
        #[inline(always)]
        |row, target| {
            let (take, class) = (|span| stash.at(row).take(span), args.class(target));
            let column = class.unwrap_or(u32::MAX);
            let part = stash.at(row).fold_under_max(
                spans(row),
                Part::empty(),
                |part, largest| part.raised(args, largest),
                #[inline(always)]
                |part, span, logits| part.add(args, span, column, logits),
            );
            let with_target = |span| part.with_target(args, span, column, take(span).open());
            let part = spans(row).at(column, with_target).unwrap_or(part);
            let (distribution, rivals) =
                (team.combine(part.distribution), team.combine(part.rivals()));

            // The thread that has the target's logit writes the results, if any thread has it.
            let own = match class {
                Ok(class) if class < args.tiling.domain().columns() => {
                    let Some([logit, score]) = part.target else {
                        return;
                    };
                    (score, logit == rivals.all && logit > rivals.earlier)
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
