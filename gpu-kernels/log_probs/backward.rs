//! The gradient of the logits. It needs no sum over the row.

use super::{Args, LEAST_LOG};
use rowfuse_device::{hint::rarely, math};
use rowfuse_rows::{Float, Source, Stash, Team, Vector, softmax::exp};

pub fn backward<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let stash = Stash::new(&team, args.logits);
    let spans = |row| team.spans::<T>(args.logits.line(row)).of(row);
    team.start(|row| stash.prefetch(spans(row), row));

    let fetch = |row| stash.fetch(spans(row), row);
    let scalars = |row| {
        let values = [
            args.log_prob,
            args.entropy,
            args.peak,
            args.log_sum,
            args.dlog_prob,
            args.dentropy,
        ];
        (
            args.targets.get(row),
            values.map(|it| it.get(row).unwrap_or(0.0)),
        )
    };
    team.for_each_row_with(fetch, scalars, |row, (target, values)| {
        let line = args.gradient.line(row);
        let class = match args.class(target) {
            Ok(class) => class,
            Err(value) => {
                return spans(row).for_each(|span| line.store(span, Vector::splat(value)));
            }
        };
        let [log_prob, entropy, peak, log_sum, dlog_prob, dentropy] = values;
        let [on_log_prob, on_entropy] =
            [dlog_prob, dentropy].map(|it| it * args.inverse_temperature);
        let level = math::fma(on_entropy, entropy, on_log_prob);
        let of_entropy = exp(log_prob) * on_entropy * (log_prob.max(LEAST_LOG) + entropy);
        let at_target = -on_log_prob * exp_m1(log_prob) - of_entropy;

        spans(row).for_each_with(
            |span| stash.at(row).take(span),
            |span, logits| {
                let capped = args.softcap.apply(logits.open());
                let logs = capped * args.inverse_temperature - peak - log_sum;
                let mut gradient =
                    logs.map(|log| exp(log) * math::fma(-on_entropy, log.max(LEAST_LOG), -level));
                if span.contains(class) {
                    rarely();
                    gradient = span.choose(class, Vector::splat(at_target), gradient);
                }
                line.store(span, args.softcap.backward(capped, gradient));
            },
        );
    });
}

/// `exp(value) - 1`, by a series where that would cancel.
pub(crate) fn exp_m1(value: f32) -> f32 {
    let series = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0];
    match value.abs() < 0.25 {
        true => value * math::polynomial(series, value),
        false => exp(value) - 1.0,
    }
}
