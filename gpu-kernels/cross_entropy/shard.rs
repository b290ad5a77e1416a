//! What crosses between the shards of a row's classes.

use rowfuse_rows::{
    Row, Scalars,
    softmax::{Picked, exp},
};

/// The forward writes a shard's own, and the backward reads those of the whole row.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Summaries {
    pub others: Scalars,
    pub target_logit: Scalars,
    pub target_weight: Scalars,
}

impl Summaries {
    pub const ABSENT: Self = Self {
        others: Scalars::ABSENT,
        target_logit: Scalars::ABSENT,
        target_weight: Scalars::ABSENT,
    };

    pub fn is_present(&self) -> bool {
        self.others.is_present()
    }

    pub fn set_target(&self, row: Row, logit: f32, weight: f32) {
        self.target_logit.set(row, logit);
        self.target_weight.set(row, weight);
    }

    pub fn load(&self, row: Row, is_weighted: bool) -> Summary {
        Summary {
            others: self.others.get(row).unwrap_or(0.0),
            target_logit: self.target_logit.get(row).unwrap_or(0.0),
            target_weight: (self.target_weight.get(row.only_if(is_weighted))).unwrap_or(1.0),
        }
    }
}

pub struct Summary {
    others: f32,
    target_logit: f32,
    pub target_weight: f32,
}

impl Summary {
    /// `others` is relative to `max`.
    pub fn softmax(&self, max: f32) -> Picked {
        Picked {
            max,
            own: exp(self.target_logit - max),
            others: self.others,
        }
    }
}
