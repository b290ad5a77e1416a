//! The log-probabilities and their gradient, in f64.

use crate::{
    ClassShard, ProbabilityOptions,
    spec::reference::{Approx, Sum},
};

/// One row of logits.
pub struct Row {
    logits: Vec<f64>,
    scores: Vec<Approx>,
    /// Of each score, along its logit.
    slopes: Vec<Approx>,
    /// The target's column, which may lie outside a shard, or else what the row's results are.
    class: Result<usize, f64>,
}

/// `log_prob`, `entropy`, `peak` and `log_sum`.
pub type Saved = [Approx; 4];

impl Row {
    pub fn new<T: Into<Approx> + Copy>(
        options: ProbabilityOptions,
        shard: Option<ClassShard>,
        logits: &[T],
        target: f64,
    ) -> Self {
        let temperature = f64::from(options.temperature);
        let score = |&logit: &T| {
            let (capped, slope) = Approx::softcapped(logit, options.softcap);
            (capped / temperature, slope / temperature)
        };
        let (scores, slopes) = logits.iter().map(score).unzip();
        let ClassShard { first, classes } = ClassShard::or_whole(shard, logits.len());
        let class = match target {
            _ if target == options.ignore_index as f64 => Err(0.0),
            _ if (0.0..classes as f64).contains(&target) => {
                Ok((target as usize).wrapping_sub(first))
            }
            _ => Err(f64::NAN),
        };
        Self {
            logits: logits.iter().map(|&it| it.into().value).collect(),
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
            Ok(class) => {
                // Any score will do for a target of another shard.
                let score = *self.scores.get(class).unwrap_or(&peak);
                [score - peak - log_sum, entropy, peak, log_sum]
            }
            Err(value) => [value.into(), value.into(), peak, log_sum],
        }
    }

    /// What a shard stores in place of those, and its `others`.
    pub fn forward_of_shard(&self) -> (Saved, Approx) {
        let ([_, entropy, peak, log_sum], zero) = (self.forward(), Approx::exact(0.0));
        let class = match self.class {
            Ok(class) => class,
            Err(value) => return ([value.into(), value.into(), zero, zero], zero),
        };
        let others = (0..self.scores.len()).filter(|&at| at != class);
        let others = Sum::of(others.map(|at| (self.scores[at] - peak).exp()));
        let entropy = if log_sum.value.is_infinite() {
            zero
        } else {
            entropy
        };
        let score = *self.scores.get(class).unwrap_or(&zero);
        ([score, entropy, peak, log_sum], others)
    }

    pub fn top_logit(&self) -> f64 {
        self.logits
            .iter()
            .copied()
            .fold(f64::NEG_INFINITY, f64::max)
    }

    pub fn is_top1(&self, log_prob: Approx) -> bool {
        let column = self.class.ok().filter(|&class| class < self.logits.len());
        column.is_some_and(|class| {
            let (own, (earlier, later)) = (self.logits[class], self.logits.split_at(class));
            !log_prob.value.is_nan()
                && own > f64::NEG_INFINITY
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
                // One step, for the change of base that a GPU's exponential needs.
                Approx::exact(log_prob) * 1.0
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
            let forward = |logits: &[f64]| Row::new(options, None, logits, target as f64).forward().map(|it| it.value);
            let gradient = Row::new(options, None, &logits, target as f64).backward(forward(&logits), [2.0, -3.0]);
            prop_assert!(agree(&gradient, &slopes(&logits, |at| 2.0 * forward(at)[0] - 3.0 * forward(at)[1])));
        }
    }
}
