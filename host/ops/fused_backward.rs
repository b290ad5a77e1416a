//! The profile and the launches that the backwards of fused norms share.

use gpu_kernels::fused_backward::{Args, SUM_PARTIALS, SUMMING_STEPS, Sums};
use rowfuse_ops::{
    Launch, Placement, Profile, Survey, Views,
    plan::{Keeps, SideWork, StripGrid},
};
use rowfuse_rows::{Entries, Partials, PerSection, Sections, Tiling};
use rowfuse_runtime::{Array, Matrix, Result};

/// One call's backward. `A` is the arguments of its kernels.
pub struct FusedBackward<'a, A: 'static> {
    pub with_sums: &'static Entries<A>,
    pub dx: &'static Entries<A>,
    pub sums: &'static Entries<A>,
    /// The mean and rstd.
    pub statistics: [Option<Array>; 2],
    /// The sums down the columns, with a row for each section.
    pub outputs: [Option<Matrix>; 2],
    /// Whether the rows of the sections take turns.
    pub interleaved: bool,
    pub args: &'a dyn Fn(&Views, Args) -> A,
}

/// The shared arguments of a kernel that sums nothing, such as a forward.
pub fn without_sums(views: &Views, tiling: Tiling, [mean, rstd]: [Option<Array>; 2]) -> Args {
    Args {
        tiling,
        mean: views.per_row(mean),
        rstd: views.per_row(rstd),
        sums: Sums {
            sections: views.one_section(),
            partials: [Partials::ABSENT; 2],
            strips: views.no_strips(),
            outputs: [PerSection::ABSENT; 2],
        },
    }
}

/// An array as dense rows of `columns`, which divide its length.
pub fn in_rows(array: Option<Array>, columns: usize) -> Option<Matrix> {
    array.map(|it| Matrix::new(it.address, it.dtype, it.len / columns, columns))
}

impl<A: Copy> FusedBackward<'_, A> {
    fn count(&self) -> usize {
        self.outputs.iter().flatten().count()
    }

    pub fn profile(&self, survey: &Survey) -> Profile {
        let mut profile = Profile::default();
        (profile.keeps_spans, profile.registers) = (Keeps::Always, 128);
        profile.staged_scalars = self.statistics.iter().flatten().count() as u32;
        let (views, count) = (&survey.views, self.count() as u32);
        let args = |tiling| (self.args)(views, without_sums(views, tiling, self.statistics));
        let threads = survey.threads_with_steps(self.with_sums, SUMMING_STEPS as u32, args);
        // Keeping the sums takes a block for each section. A margin limits the blocks, and an
        // invariant plan must suit any number of sections.
        let problem = survey.problem;
        let may_keep_sums = !problem.batch_invariant || problem.sm_margin == 0;
        let threads = [if may_keep_sums { threads } else { 0 }, 0, 0];
        profile.side_work = SideWork::ColumnSums { count, threads };
        profile
    }

    pub fn scratch_values(&self, placement: &Placement) -> usize {
        self.count() * placement.partial_values()
    }

    /// # Safety
    /// As for [`Kernels::queue`](rowfuse_ops::Kernels::queue), and `args` adds the views of the other operands.
    pub unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let (views, placement, shape) = (&launch.views, launch.placement, launch.problem.shape);
        let sections = launch.sections(self.interleaved);
        let mut args = without_sums(views, launch.tiling(), self.statistics);
        // SAFETY: the placement was made for these operands, and each grid for its strips.
        unsafe {
            if !placement.fused {
                launch.main(self.dx, (self.args)(views, args))?;
                return self.queue_sums(launch, sections, &placement.sums_alone);
            }
            let leader = Matrix::new(0, launch.problem.dtype, 0, shape.columns as usize);
            args.sums = Sums {
                sections,
                partials: launch.partials(leader, self.outputs),
                strips: launch.strips_over_partials(self.outputs),
                outputs: self.outputs.map(|it| views.per_section(it)),
            };
            launch.main(self.with_sums, (self.args)(views, args))?;
            if self.count() == 0 {
                return Ok(());
            }
            launch.on_grid(&SUM_PARTIALS, &placement.sums_alone.grid, args.sums)
        }
    }

    /// The sums alone, by a kernel that reads the rows for itself.
    ///
    /// # Safety
    /// As for [`Self::queue`], and `grid` is the placement's for `sections`.
    pub unsafe fn queue_sums(
        &self,
        launch: &Launch,
        sections: Sections,
        grid: &StripGrid,
    ) -> Result<()> {
        if self.count() == 0 {
            return Ok(());
        }
        let views = &launch.views;
        let mut args = without_sums(views, launch.tiling(), self.statistics);
        args.sums = Sums {
            sections,
            strips: launch.strips_over_rows(grid, self.outputs),
            outputs: self.outputs.map(|it| views.per_section(it)),
            ..args.sums
        };
        // SAFETY: the caller makes the same promise.
        unsafe { launch.on_grid(self.sums, &grid.grid, (self.args)(views, args)) }
    }
}
