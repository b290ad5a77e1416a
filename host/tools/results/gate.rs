//! What makes `compare` exit with status 1.

use super::pairing::{Pair, geomean, is_below};

/// `limit` is `--fail-below`. With neither flag, nothing is a regression.
pub fn regressions(
    pairs: &[Pair],
    limit: Option<f64>,
    strict: bool,
) -> impl Iterator<Item = String> {
    let is_on = limit.is_some() || strict;
    let limit = limit.unwrap_or(0.0);
    let of_pair = move |pair: &Pair| {
        let fault = match (pair.a, pair.b, pair.speedup()) {
            (_, _, Some(speedup)) if is_below(speedup, limit) && !pair.is_within_noise() => {
                format!("is at {speedup:.3}, below {limit}")
            }
            (Some(a), Some(b), _) if a.ms.is_some() && b.ms.is_none() => {
                "ran in A, and failed in B".into()
            }
            (None, _, _) if strict => "is not in A".into(),
            (_, None, _) if strict => "is not in B".into(),
            _ => return None,
        };
        Some(format!("{} {fault}", pair.name()))
    };
    let overall = match geomean(pairs) {
        None => Some("nothing could be compared".into()),
        Some(mean) => {
            is_below(mean, limit).then(|| format!("all cells average {mean:.3}, below {limit}"))
        }
    };
    let all = pairs.iter().filter_map(of_pair).chain(overall);
    all.take_while(move |_| is_on)
}

/// A warning of the cells that only a strict gate would notice.
pub fn blind_spot(pairs: &[Pair]) -> Option<String> {
    let is_alone = |pair: &&Pair| pair.a.is_none() || pair.b.is_none();
    let (alone, all) = (pairs.iter().filter(is_alone).count(), pairs.len());
    (alone > 0).then(|| {
        format!(
            "{alone} of {all} cells are in one file only, and pass unjudged; --strict fails them"
        )
    })
}
