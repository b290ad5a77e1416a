//! Where a row's loss goes: to its result, or for a shard of the classes, to a summary.

use super::{definition::Target, logits::Logits};
use rowfuse_rows::{Float, Team, softmax::Picked};

impl<T: Float> Logits<'_, T> {
    #[inline(always)]
    pub fn store_result(&self, team: &Team, softmax: Picked, logit: Option<f32>, spread: f32) {
        match self.args.summaries.is_present() {
            true => self.store_summary(team, softmax, logit, spread),
            false => self.store_loss(team, softmax, logit, spread),
        }
    }

    /// The thread that has the target's logit writes the loss.
    fn store_loss(&self, team: &Team, softmax: Picked, logit: Option<f32>, spread: f32) {
        let (args, row, definition) = (self.args, self.row, &self.args.definition);
        // A sum of the rows is divided as a whole.
        let divided = |loss| match args.divides_rows {
            true => loss / self.denominator.value::<T>().unwrap_or(1.0),
            false => loss,
        };
        match self.target {
            Target::Class { weight, .. } => {
                if let Some(logit) = logit {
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
    fn store_summary(&self, team: &Team, softmax: Picked, logit: Option<f32>, spread: f32) {
        let (args, row, definition) = (self.args, self.row, &self.args.definition);
        match self.target {
            Target::Class { index, weight } if index < args.tiling.domain().columns() => {
                if let Some(logit) = logit {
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
}
