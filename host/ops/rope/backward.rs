//! The backward's checks, profile and launch.

use super::{
    forward::goes_with,
    raw::{Rope, RopeBackward},
};
use crate::ops::fused_backward::FusedBackward;
use gpu_kernels::rope::{Args, entries};
use rowfuse_ops::{Kernels, Launch, Placement, Problem, Profile, Survey, checks};
use rowfuse_runtime::{Matrix, Result};

// SAFETY: the body stashes a head's gradient and the two tables. With a norm it also stashes the head and
// its rstd, and keeps both weights.
unsafe impl Kernels for RopeBackward {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        let (rotation, has_norm) = (self.rotation(), self.q_weight.is_some());
        rotation.describe_heads(["dk_out", "dk"], problem)?;
        goes_with("q", self.q, has_norm, "it goes with `q_weight`")?;
        goes_with("rstd", self.rstd, has_norm, "it goes with `q_weight`")?;
        goes_with(
            "k",
            self.k,
            self.k_weight.is_some(),
            "it goes with `k_weight`",
        )?;
        rotation.check_keys("k", self.k)?;
        for (name, gradient, weight) in [
            ("dq_weight", self.dq_weight, self.q_weight),
            ("dk_weight", self.dk_weight, self.k_weight),
        ] {
            match (gradient, weight) {
                (Some(gradient), Some(weight)) => checks::length(name, gradient.len, weight.len)?,
                _ => checks::absent(name, gradient, "there is no such weight")?,
            }
            problem.distinguish([gradient.is_some()]);
        }
        Ok(())
    }

    fn profile(&self, survey: &Survey) -> Profile {
        let mut profile = match self.q_weight {
            Some(_) => self.fused(|it| it.profile(survey)),
            None => self.rotation().profile(survey),
        };
        profile.pairs_spans = self.rotation().pairs_spans(survey.problem);
        profile
    }

    fn scratch_values(&self, placement: &Placement) -> usize {
        self.fused(|it| it.scratch_values(placement))
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        self.fused(|it| unsafe { it.queue(launch) })
    }
}

impl RopeBackward {
    /// The forward that has the same heads, tables and weights.
    fn rotation(&self) -> Rope {
        Rope {
            k: self.dk_out,
            k_out: self.dk,
            interleaved: self.interleaved,
            q_weight: self.q_weight,
            k_weight: self.k_weight,
            weight_offset: self.weight_offset,
            rounding: self.rounding,
            rstd: self.rstd,
            ..Rope::new(self.heads, self.dq_out, self.cos, self.sin, self.dq)
        }
    }

    fn fused<T>(&self, work: impl FnOnce(FusedBackward<Args>) -> T) -> T {
        let rotation = self.rotation();
        work(FusedBackward {
            with_sums: &entries::WITH_SUMS,
            dx: match self.q_weight {
                Some(_) => &entries::DX,
                None => &entries::WITHOUT_NORM,
            },
            sums: &entries::SUMS,
            statistics: [None, self.rstd],
            outputs: [self.dq_weight, self.dk_weight].map(|it| it.map(Matrix::from)),
            interleaved: false,
            args: &|views, norm| {
                let args = rotation.args(views, norm);
                Args {
                    x: rotation.heads(views, self.q, self.k),
                    dy: args.x,
                    ..args
                }
            },
        })
    }
}
