//! Each row's log-probability of its target, its entropy, and whether the target is its top class.

pub(crate) mod backward;
pub mod entries;
mod forward;
mod measures;

use crate::cross_entropy::Classes;
use rowfuse_rows::{Indices, Rows, Scalars, Softcap, Tiling};

/// Below this, a probability is 0 in f32. A bound keeps it from being multiplied by an infinity.
const LEAST_LOG: f32 = -200.0;

/// The forward writes the values of the rows, and the backward reads them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub logits: Rows,
    pub targets: Indices,
    pub classes: Classes,
    pub ignore_index: i64,
    pub softcap: Softcap,
    pub inverse_temperature: f32,
    pub log_prob: Scalars,
    pub entropy: Scalars,
    pub peak: Scalars,
    pub log_sum: Scalars,
    pub is_top1: Scalars,
    /// These two are only for a shard of the classes.
    pub others: Scalars,
    pub top_logit: Scalars,
    pub dlog_prob: Scalars,
    pub dentropy: Scalars,
    pub gradient: Rows,
}

impl Args {
    /// A target's column, or else what its row's results are: 0 if it is ignored, and NaN if it is
    /// out of range.
    fn class(&self, target: Option<i64>) -> Result<u32, f32> {
        match target.filter(|index| *index != self.ignore_index) {
            None => Err(0.0),
            Some(index) => self.classes.column_of(index).ok_or(f32::NAN),
        }
    }
}
