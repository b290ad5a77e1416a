//! The settings of a norm.

use gpu_kernels::norm::Weighting;
use rowfuse_ops::checks;
use rowfuse_runtime::{Array, Result};
use serde::Deserialize;

/// Which normalisation to apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Norm {
    /// Divides by the root mean square.
    Rms,
    /// Subtracts the mean, and divides by the standard deviation.
    Layer,
}

/// Where a norm rounds to x's type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Rounding {
    /// Once, at the end.
    #[default]
    Single,
    /// Also before the weight is applied, as Hugging Face's Llama does.
    Llama,
}

impl Rounding {
    pub(super) fn for_kernel(self) -> gpu_kernels::norm::Rounding {
        match self {
            Self::Single => gpu_kernels::norm::Rounding::Single,
            Self::Llama => gpu_kernels::norm::Rounding::Llama,
        }
    }
}

/// No offset is -0, the one value whose addition changes no weight, so that the entries that leave
/// the addition out give the same bits.
pub(super) fn offset_for_kernel(offset: f32) -> f32 {
    if offset == 0.0 { -0.0 } else { offset }
}

pub fn weighting(offset: f32, rounding: Rounding) -> Weighting {
    Weighting {
        offset: offset_for_kernel(offset),
        rounding: rounding.for_kernel(),
    }
}

/// A backward has the forward's mean if that had one.
#[inline]
pub fn check_saved_mean(norm: Norm, mean: Option<Array>) -> Result<()> {
    match norm {
        Norm::Rms => checks::absent("mean", mean, "only LayerNorm has a mean"),
        Norm::Layer => checks::present("mean", mean, "LayerNorm needs the forward's").map(drop),
    }
}
