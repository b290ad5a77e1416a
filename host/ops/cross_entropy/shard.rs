//! Logits that hold only some of the classes.

use super::{
    raw::{CrossEntropy, CrossEntropyBackward},
    settings::Reduction,
};
use gpu_kernels::cross_entropy::Classes;
use rowfuse_ops::checks;
use rowfuse_runtime::{Array, Error, Result};
use serde::Deserialize;

/// As many as a row may have columns.
const MOST_CLASSES: usize = 1 << 30;
const ONLY_FOR_SHARDS: &str = "it is only for a `shard`";

/// Says that the N columns of the logits are the classes from `first` on, of `classes` in all.
/// Targets count all the classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClassShard {
    /// The class of column 0.
    pub first: usize,
    /// The classes of all shards together.
    pub classes: usize,
}

impl ClassShard {
    /// With no shard, the columns are all the classes.
    #[inline(always)]
    pub(crate) fn or_whole(shard: Option<Self>, columns: usize) -> Self {
        shard.unwrap_or(Self {
            first: 0,
            classes: columns,
        })
    }

    pub(crate) fn check(self, columns: usize) -> Result<()> {
        let Self { first, classes } = self;
        if first.saturating_add(columns) <= classes && classes <= MOST_CLASSES {
            return Ok(());
        }
        let found = format!("it has {columns} classes from {first} on, of {classes}");
        let wanted = "but must lie within at most 2^30";
        Err(Error::invalid("shard", format!("{found}, {wanted}")))
    }

    /// Checks an operand that a call has exactly if it has a shard.
    #[inline(always)]
    pub(crate) fn goes_with(
        shard: Option<Self>,
        name: &'static str,
        operand: Option<Array>,
    ) -> Result<()> {
        match shard {
            Some(_) => checks::present(name, operand, "a `shard` needs it").map(drop),
            None => checks::absent(name, operand, ONLY_FOR_SHARDS),
        }
    }

    /// Of a shard that has been checked.
    pub(crate) fn for_kernels(self) -> Classes {
        Classes {
            first: self.first as u32,
            count: self.classes as u32,
        }
    }
}

impl CrossEntropy {
    #[inline]
    pub(super) fn check_shard(&self) -> Result<()> {
        ClassShard::goes_with(self.shard, "others", self.others)?;
        ClassShard::goes_with(self.shard, "target_logit", self.target_logit)?;
        let Some(shard) = self.shard else {
            return checks::absent("target_weight", self.target_weight, ONLY_FOR_SHARDS);
        };
        let reason = "a `shard` has only a part of each loss";
        checks::present("lse", self.lse, "a `shard` needs it")?;
        checks::absent("gradient", self.gradient, reason)?;
        checks::absent("divisor", self.divisor, reason)?;
        if self.loss_options.reduction != Reduction::None {
            return Err(Error::invalid("reduction", reason));
        }
        shard.check(self.logits.columns)
    }
}

impl CrossEntropyBackward {
    #[inline]
    pub(super) fn check_shard(&self) -> Result<()> {
        ClassShard::goes_with(self.shard, "others", self.others)?;
        ClassShard::goes_with(self.shard, "target_logit", self.target_logit)?;
        let Some(shard) = self.shard else {
            checks::absent("target_weight", self.target_weight, ONLY_FOR_SHARDS)?;
            return checks::absent("class_weight_sum", self.class_weight_sum, ONLY_FOR_SHARDS);
        };
        if self.class_weights.is_some() {
            let reason = "a `shard` with class weights needs it";
            checks::present("target_weight", self.target_weight, reason)?;
            if self.loss_options.label_smoothing > 0.0 {
                checks::present("class_weight_sum", self.class_weight_sum, reason)?;
            }
        } else {
            checks::absent(
                "class_weight_sum",
                self.class_weight_sum,
                "there are no `class_weights`",
            )?;
        }
        if self.loss_options.reduction == Reduction::Mean {
            return Err(Error::invalid(
                "reduction",
                "a `shard` cannot count: give a sum its `divisor`",
            ));
        }
        if self.held_upstream.is_some() {
            return Err(Error::invalid(
                "held_upstream",
                "a `shard`'s forward writes none",
            ));
        }
        shard.check(self.logits.columns)
    }
}
