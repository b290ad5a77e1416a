//! The settings of a gated linear unit.

use gpu_kernels::glu as kernel;
use rowfuse_ops::checks;
use rowfuse_runtime::Result;
use serde::Deserialize;

/// What the gate passes through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Activation {
    /// `x * sigmoid(x)`, as in SwiGLU.
    #[default]
    Silu,
    /// GELU by the error function.
    Gelu,
    /// GELU's approximation by tanh.
    GeluTanh,
    /// gpt-oss's form: `(clamp(up, -limit, limit) + 1) * g * sigmoid(1.702 g)`, where `g` is
    /// `min(gate, limit)`.
    Clamped {
        /// Positive.
        limit: f32,
    },
}

impl Activation {
    pub(crate) fn check(self) -> Result<()> {
        let Self::Clamped { limit } = self else {
            return Ok(());
        };
        let range = f32::MIN_POSITIVE..=f32::INFINITY;
        checks::value("activation", limit, range, "a positive limit")
    }

    /// With its limit.
    pub(crate) fn for_kernel(self) -> (kernel::Activation, f32) {
        match self {
            Self::Silu => (kernel::Activation::Silu, 0.0),
            Self::Gelu => (kernel::Activation::Gelu, 0.0),
            Self::GeluTanh => (kernel::Activation::GeluTanh, 0.0),
            Self::Clamped { limit } => (kernel::Activation::Clamped, limit),
        }
    }
}
