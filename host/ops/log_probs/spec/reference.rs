//! The log-probabilities and their gradient, in f64.

use crate::{
    ProbabilityOptions,
    spec::reference::{Approx, Sum},
};

/// One row of logits.
pub struct Row<'a> {
    logits: &'a [f64],
    scores: Vec<Approx>,
    /// Of each score, along its logit.
    slopes: Vec<Approx>,
    /// The target's class, or else what the row's results are.
    class: Result<usize, f64>,
}

/// `log_prob`, `entropy`, `peak` and `log_sum`.
pub type Saved = [Approx; 4];

impl<'a> Row<'a> {
    pub fn new(options: ProbabilityOptions, logits: &'a [f64], target: f64) -> Self {
        let temperature = f64::from(options.temperature);
        let score = |&logit: &f64| {
            let (capped, slope) = Approx::softcapped(logit, options.softcap);
            (capped / temperature, slope / temperature)
        };
        let (scores, slopes) = logits.iter().map(score).unzip();
        let class = match target {
            _ if target == options.ignore_index as f64 => Err(0.0),
            _ if (0.0..logits.len() as f64).contains(&target) => Ok(target as usize),
            _ => Err(f64::NAN),
        };
        Self {
            logits,
            scores,
            slopes,
            class,
        }
    }

    pub fn forward(&self) -> Saved {
        let largest =
            |one: Approx, other: &Approx| if other.value > one.value { *other } else { one };
        let peak = self
            .scores
            .iter()
            .fold(Approx::exact(f32::MIN.into()), largest);
        let log_sum = Sum::of(self.scores.iter().map(|&score| (score - peak).exp())).ln();
        let logs = || self.scores.iter().map(|&score| score - peak - log_sum);
        let possible = logs().filter(|log| log.value != f64::NEG_INFINITY);
        let entropy = Approx::exact(0.0) - Sum::of(possible.map(|log| log.exp() * log));
        match self.class {
            Ok(class) => [self.scores[class] - peak - log_sum, entropy, peak, log_sum],
            Err(value) => [value.into(), value.into(), peak, log_sum],
        }
    }

    pub fn is_top1(&self, log_prob: Approx) -> bool {
        self.class.is_ok_and(|class| {
            let (own, (earlier, later)) = (self.logits[class], self.logits.split_at(class));
            !log_prob.value.is_nan()
                && earlier.iter().all(|&it| it < own)
                && later.iter().all(|&it| it <= own)
        })
    }

    /// From what the kernel is given, and the gradients of `log_prob` and `entropy`.
    pub fn backward(
        &self,
        [log_prob, entropy, peak, log_sum]: [f64; 4],
        [dlog_prob, dentropy]: [f64; 2],
    ) -> Vec<Approx> {
        let class = match self.class {
            Ok(class) => class,
            Err(value) => return vec![value.into(); self.logits.len()],
        };
        let gradient = |(at, &score): (usize, &Approx)| {
            let log = if at == class {
                log_prob.into()
            } else {
                score - peak - log_sum
            };
            let bounded = if log.value < -200.0 {
                Approx::exact(-200.0)
            } else {
                log
            };
            let of_log_prob = (Approx::exact(f64::from(at == class)) - log.exp()) * dlog_prob;
            (of_log_prob - log.exp() * (bounded * dentropy + Approx::exact(entropy) * dentropy))
                * self.slopes[at]
        };
        self.scores.iter().enumerate().map(gradient).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::reference::slopes::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn the_gradient_is_the_slope(logits in row(), target in 0..COLUMNS, softcap in proptest::option::of(0.5..5.0_f32)) {
            let options = ProbabilityOptions { temperature: 0.7, softcap, ..Default::default() };
            let forward = |logits: &[f64]| Row::new(options, logits, target as f64).forward().map(|it| it.value);
            let gradient = Row::new(options, &logits, target as f64).backward(forward(&logits), [2.0, -3.0]);
            prop_assert!(agree(&gradient, &slopes(&logits, |at| 2.0 * forward(at)[0] - 3.0 * forward(at)[1])));
        }
    }
}
