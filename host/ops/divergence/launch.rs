//! The checks, profile and launch of a divergence.

use super::raw::Divergence;
use crate::ops::cross_entropy::raw::is_per_row;
use gpu_kernels::divergence::{Args, Formula, entries};
use rowfuse_ops::{Kernels, Launch, Problem, Profile, Survey, checks, plan::Work};
use rowfuse_rows::Softcap;
use rowfuse_runtime::Result;

// SAFETY: the body stashes both matrices of logits.
unsafe impl Kernels for Divergence {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        let definition = self.definition;
        definition.check()?;
        if self.gradient.is_none() {
            checks::absent("upstream", self.upstream, "there is no `gradient` to scale")?;
            checks::absent("divisor", self.divisor, "there is no `gradient` to scale")?;
        }
        let softcap = definition.student_softcap.or(definition.teacher_softcap);
        problem.distinguish([
            definition.beta == 0.0,
            definition.beta == 1.0,
            softcap.is_some(),
        ]);
        // Each row is cut anew, and no entry relies on rows that are in step.
        (problem.period, problem.in_step) = (1, false);
        Ok(())
    }

    /// Two wide rows leave room for few blocks. With the many spans a thread that exponentials
    /// usually get, those would have too few warps to keep a multiprocessor busy.
    fn profile(&self, _: &Survey) -> Profile {
        let mut profile = Profile::of(Work::Heavy);
        profile.registers = 80;
        profile
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let (views, definition) = (&launch.views, self.definition);
        let args = Args {
            tiling: launch.tiling(),
            student: views.rows(self.student),
            teacher: views.rows(self.teacher),
            student_softcap: Softcap::new(definition.student_softcap, views.precision()),
            teacher_softcap: Softcap::new(definition.teacher_softcap, views.precision()),
            inverse_temperature: 1.0 / definition.temperature,
            formula: Formula {
                beta: definition.beta,
            },
            mask: views.indices(self.mask),
            divergence: views.per_row(self.divergence),
            gradient: views.rows(self.gradient),
            upstream: match is_per_row(self.upstream) {
                true => views.per_row(self.upstream),
                false => views.single(self.upstream),
            },
            divisor: views.number(self.divisor),
        };
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe { launch.main(&entries::DIVERGENCE, args) }
    }
}
