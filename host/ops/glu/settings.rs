//! The settings of a gated linear unit.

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
