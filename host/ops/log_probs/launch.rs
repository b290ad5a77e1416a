//! The checks, profiles and launches of the log-probabilities.

use super::{
    raw::{LogProbs, LogProbsBackward},
    settings::ProbabilityOptions,
};
use crate::ClassShard;
use gpu_kernels::log_probs::{Args, entries};
use rowfuse_ops::{Kernels, Launch, Problem, Profile, Survey, checks, plan::Work};
use rowfuse_rows::{Rows, Scalars, Softcap};
use rowfuse_runtime::Result;

// SAFETY: the body stashes the logits.
unsafe impl Kernels for LogProbs {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        ClassShard::goes_with(self.shard, "others", self.others)?;
        describe(self.definition, self.shard, problem)
    }

    fn profile(&self, _: &Survey) -> Profile {
        let mut profile = Profile::of(Work::Exponential);
        profile.is_single_pass = true;
        profile
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe { launch.main(&entries::FORWARD, self.args(launch)) }
    }
}

// SAFETY: the body stashes the logits.
unsafe impl Kernels for LogProbsBackward {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        describe(self.definition, self.shard, problem)
    }

    /// It reads each span once too, but background copies overlap its stores better than loads do.
    fn profile(&self, _: &Survey) -> Profile {
        Profile::of(Work::Exponential)
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let forward = LogProbs {
            definition: self.definition,
            shard: self.shard,
            entropy: Some(self.entropy),
            peak: Some(self.peak),
            log_sum: Some(self.log_sum),
            ..LogProbs::new(self.logits, self.targets, self.log_prob)
        };
        let args = Args {
            dlog_prob: launch.views.per_row(self.dlog_prob),
            dentropy: launch.views.per_row(self.dentropy),
            gradient: launch.views.rows(self.gradient),
            ..forward.args(launch)
        };
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe { launch.main(&entries::BACKWARD, args) }
    }
}

impl LogProbs {
    fn args(&self, launch: &Launch) -> Args {
        let (views, definition) = (&launch.views, self.definition);
        Args {
            tiling: launch.tiling(),
            logits: views.rows(self.logits),
            targets: views.indices(self.targets),
            classes: ClassShard::or_whole(self.shard, self.logits.columns).for_kernels(),
            ignore_index: definition.ignore_index,
            softcap: Softcap::new(definition.softcap, views.precision()),
            inverse_temperature: 1.0 / definition.temperature,
            log_prob: views.per_row(self.log_prob),
            entropy: views.per_row(self.entropy),
            peak: views.per_row(self.peak),
            log_sum: views.per_row(self.log_sum),
            is_top1: views.per_row(self.is_top1),
            others: views.per_row(self.others),
            top_logit: views.per_row(self.top_logit),
            dlog_prob: Scalars::ABSENT,
            dentropy: Scalars::ABSENT,
            gradient: Rows::ABSENT,
        }
    }
}

fn describe(
    definition: ProbabilityOptions,
    shard: Option<ClassShard>,
    problem: &mut Problem,
) -> Result<()> {
    shard.map_or(Ok(()), |shard| shard.check(problem.shape.columns as usize))?;
    let positive = |name, value| {
        checks::value(
            name,
            value,
            f32::MIN_POSITIVE..=f32::MAX,
            "finite and positive",
        )
    };
    positive("temperature", definition.temperature)?;
    positive("softcap", definition.softcap.unwrap_or(1.0))?;
    problem.distinguish([definition.softcap.is_some()]);
    Ok(())
}
