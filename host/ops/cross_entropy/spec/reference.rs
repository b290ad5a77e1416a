//! Cross-entropy, as PyTorch defines it, with a softcap and a z-loss.

use crate::{
    LossOptions, Reduction,
    spec::reference::{Approx, Sum},
};

/// What all the rows of a loss share.
#[derive(Clone, Copy, Debug)]
pub struct LossDefinition<'a> {
    pub options: LossOptions,
    pub classes: usize,
    pub class_weights: Option<&'a [f64]>,
}

/// One row of the loss.
#[derive(Clone, Debug)]
pub struct LossRow {
    /// Before the reduction.
    pub loss: Approx,
    pub lse: Approx,
    pub gradient: Vec<Approx>,
}

impl LossDefinition<'_> {
    /// Whether `target` is neither a class nor the ignored index.
    pub fn is_bad(&self, target: i64) -> bool {
        target != self.options.ignore_index && self.class(target).is_none()
    }

    /// What the reduction divides by, given the targets of all rows.
    pub fn denominator(&self, targets: &[i64]) -> Approx {
        if self.options.reduction != Reduction::Mean {
            return Approx::exact(1.0);
        }
        let classes = targets.iter().filter_map(|&target| self.class(target));
        Sum::of(classes.map(|class| self.weight(class)))
    }

    /// The operation's `loss`, from that of every row.
    pub fn reduce(&self, losses: &[Approx], targets: &[i64]) -> Vec<Approx> {
        if self.options.reduction == Reduction::None {
            return losses.to_vec();
        }
        let total = Sum::of(losses.iter().copied());
        let denominator = self.denominator(targets);
        let stays = self.options.empty_mean_is_zero && denominator.value == 0.0;
        vec![if stays { total } else { total / denominator }]
    }

    /// The log-sum-exp of a row, after the softcap.
    pub fn lse(&self, logits: &[f64]) -> Approx {
        let z: Vec<_> = logits.iter().map(|&x| self.capped(x).0).collect();
        log_sum_exp(&z)
    }

    /// The loss of a row, and its gradient times `upstream / denominator`.
    pub fn row(
        &self,
        logits: &[impl Into<Approx> + Copy],
        target: i64,
        upstream: f64,
        denominator: Approx,
    ) -> LossRow {
        let (z, slopes): (Vec<_>, Vec<_>) = logits.iter().map(|&x| self.capped(x)).unzip();
        let lse = log_sum_exp(&z);
        let Some(class) = self.class(target) else {
            let loss = Approx::exact(if self.is_bad(target) { f64::NAN } else { 0.0 });
            let gradient = vec![loss; z.len()];
            return LossRow {
                loss,
                lse,
                gradient,
            };
        };

        // The loss is the sum of `share * (lse - z)` over the classes.
        let smoothing = Approx::exact(self.options.label_smoothing.into());
        let target_share = (Approx::exact(1.0) - smoothing) * self.weight(class);
        let spread = smoothing / self.classes as f64;
        let spread_share = |class| spread * self.weight(class);
        let spread_total = Sum::of((0..z.len()).map(spread_share));
        let z_loss = f64::from(self.options.z_loss);

        let mut loss = target_share * (lse - z[class]) + lse * lse * z_loss;
        // Without smoothing, a masked class adds nothing rather than 0 times infinity.
        if smoothing.value > 0.0 {
            let spread_z = Sum::of((0..z.len()).map(|at| spread_share(at) * z[at]));
            loss = loss + (spread_total * lse - spread_z);
        }

        let dlse = target_share + spread_total + lse * (2.0 * z_loss);
        let factor = Approx::exact(upstream) / denominator;
        let gradient = (0..z.len()).map(|at| {
            let dz = (z[at] - lse).exp() * dlse - spread_share(at);
            let dz = if at == class { dz - target_share } else { dz };
            dz * slopes[at] * factor
        });
        LossRow {
            loss,
            lse,
            gradient: gradient.collect(),
        }
    }

    fn class(&self, target: i64) -> Option<usize> {
        let class = usize::try_from(target).ok()?;
        (class < self.classes && target != self.options.ignore_index).then_some(class)
    }

    fn weight(&self, class: usize) -> Approx {
        Approx::exact(self.class_weights.map_or(1.0, |weights| weights[class]))
    }

    fn capped(&self, logit: impl Into<Approx>) -> (Approx, Approx) {
        Approx::softcapped(logit, self.options.softcap)
    }
}

fn log_sum_exp(z: &[Approx]) -> Approx {
    let largest = z.iter().map(|z| z.value).fold(f64::MIN, f64::max);
    Sum::of(z.iter().map(|&z| (z - largest).exp())).ln() + largest
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::reference::slopes::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn the_gradient_of_the_loss_is_its_slope(
            (logits, weights) in (row(), proptest::option::of(row())),
            target in 0..COLUMNS as i64,
            (smoothing, z_loss, softcap) in (0.0..1.0_f32, 0.0..0.5_f32, proptest::option::of(0.5..5.0_f32)),
        ) {
            let mut options = LossOptions::default();
            (options.label_smoothing, options.z_loss, options.softcap) = (smoothing, z_loss, softcap);
            let loss = LossDefinition { options, classes: COLUMNS, class_weights: weights.as_deref() };
            let row = |logits: &[f64]| loss.row(logits, target, 3.0, Approx::exact(2.0));
            let differences = slopes(&logits, |logits| 1.5 * row(logits).loss.value);
            prop_assert!(agree(&row(&logits).gradient, &differences));
        }
    }

    #[test]
    fn a_weighted_and_smoothed_mean_is_pytorchs() {
        let options = LossOptions {
            label_smoothing: 0.25,
            ..LossOptions::default()
        };
        let class_weights = Some(&[0.5, 1.0, 2.0][..]);
        let loss = LossDefinition {
            options,
            classes: 3,
            class_weights,
        };
        let (logits, targets) = (
            [[1.0, 2.0, 3.0], [0.0, 0.0, 9.0], [0.5, -1.0, 0.0]],
            [0, -100, 2],
        );
        let denominator = loss.denominator(&targets);
        let rows = [0, 1, 2].map(|row| loss.row(&logits[row], targets[row], 1.0, denominator));
        let mean = loss.reduce(&rows.each_ref().map(|row| row.loss), &targets);
        // From torch.nn.functional.cross_entropy in f64.
        assert!(agree(&mean, &[1.291655]));
        assert!(agree(&rows[0].gradient, &[-0.142659, 0.031928, 0.110731]));
    }
}
