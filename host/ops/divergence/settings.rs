//! The settings of a divergence.

use rowfuse_ops::checks;
use rowfuse_runtime::Result;
use serde::Deserialize;

/// Which divergence, of which softmaxes: p is the teacher's and q the student's.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DivergenceOptions {
    /// 0, the default, is KL(p, q), and 1 is KL(q, p). Between them it is
    /// `beta * KL(p, m) + (1 - beta) * KL(q, m)`, with `m = beta * p + (1 - beta) * q`.
    pub beta: f32,
    /// Divides the logits of both, after their softcaps. It is 1 by default.
    pub temperature: f32,
    /// Replaces each of the student's logits by `cap * tanh(logit / cap)`.
    pub student_softcap: Option<f32>,
    /// The same for the teacher's.
    pub teacher_softcap: Option<f32>,
}

impl Default for DivergenceOptions {
    fn default() -> Self {
        Self {
            beta: 0.0,
            temperature: 1.0,
            student_softcap: None,
            teacher_softcap: None,
        }
    }
}

impl DivergenceOptions {
    pub(crate) fn check(&self) -> Result<()> {
        checks::value("beta", self.beta, 0.0..=1.0, "from 0 to 1")?;
        for (name, value) in [
            ("temperature", Some(self.temperature)),
            ("student_softcap", self.student_softcap),
            ("teacher_softcap", self.teacher_softcap),
        ] {
            let positive = f32::MIN_POSITIVE..=f32::MAX;
            checks::value(name, value.unwrap_or(1.0), positive, "finite and positive")?;
        }
        Ok(())
    }
}
