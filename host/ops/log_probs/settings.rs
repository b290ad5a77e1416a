//! The settings of the log-probabilities.

use serde::Deserialize;

/// How logits become probabilities: the softcap, then the temperature, then the softmax.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ProbabilityOptions {
    /// Divides the logits. It is 1 by default.
    pub temperature: f32,
    /// Replaces each logit by `cap * tanh(logit / cap)`.
    pub softcap: Option<f32>,
    /// A row with this target gives zeros, and has no gradient. It is -100 by default.
    pub ignore_index: i64,
}

impl Default for ProbabilityOptions {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            softcap: None,
            ignore_index: -100,
        }
    }
}
