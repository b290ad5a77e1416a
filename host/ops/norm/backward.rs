//! The backward's checks, profile and launch.

use super::{
    raw::NormBackward,
    settings::{Norm, Rounding, check_saved_mean, offset_for_kernel},
};
use gpu_kernels::norm::{
    backward::{Args, Saved},
    column_sums::{FromPartials, FromRows, Sums},
    entries,
};
use rowfuse_ops::{
    Kernels, Launch, Placement, Problem, Profile, Survey, Views, checks,
    plan::{Keeps, SideWork, StripGrid},
};
use rowfuse_rows::{Entries, Partials, Strips, Tiling};
use rowfuse_runtime::{Array, Result};

// SAFETY: the body stashes x, dy, dsum and the statistics, and keeps the weight.
unsafe impl Kernels for NormBackward {
    const BUILD: &'static str = crate::BUILD;

    #[inline]
    fn describe(&self, problem: &mut Problem) -> Result<()> {
        checks::finite("weight_offset", self.weight_offset)?;
        check_saved_mean(self.norm, self.mean)?;
        problem.distinguish([
            self.norm == Norm::Rms,
            self.rounding == Rounding::Single,
            self.weight_offset == 0.0,
        ]);
        Ok(())
    }

    fn profile(&self, survey: &Survey) -> Profile {
        let mut profile = Profile::default();
        (profile.keeps_spans, profile.registers) = (Keeps::Always, 128);
        profile.staged_scalars = 1 + u32::from(self.mean.is_some());
        let (views, partials) = (&survey.views, [Partials::ABSENT; 2]);
        let args = |tiling| self.args(views, tiling, views.no_strips(), partials);
        profile.holds_in_registers = survey.holds_in_registers(self.dx_entries(), args);
        let threads = [2, 3, 4]
            .map(|steps| survey.threads_with_steps(self.summing_entries(steps), steps, args));
        let count = self.sum_count() as u32;
        profile.side_work = SideWork::ColumnSums { count, threads };
        profile
    }

    fn scratch_values(&self, placement: &Placement) -> usize {
        self.sum_count() * placement.partial_values()
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let (views, placement, outputs) = (&launch.views, launch.placement, self.outputs());
        let partials = launch.partials(self.dy, outputs);
        let has_second_pass = self.sum_count() > 0 && !placement.fused;
        let is_in_place = [self.x, self.dy]
            .iter()
            .any(|it| it.address == self.dx.address);
        let alone = &placement.sums_alone;
        let beside = (placement.sums_beside).filter(|_| has_second_pass && !is_in_place);

        // SAFETY: the placement was made for these operands, and each grid for its strips.
        unsafe {
            // It goes first, since dx may overwrite what it reads.
            if has_second_pass && beside.is_none() {
                let sums = self.sums(views, launch.strips_over_rows(alone, outputs));
                let saved = self.saved(views);
                launch.on_grid(&entries::SUM_ROWS, &alone.grid, FromRows { sums, saved })?;
            }
            if launch.problem.shape.rows > 0 {
                let main = beside.unwrap_or(StripGrid::none(placement.grid));
                let args = self.args(
                    views,
                    launch.tiling(),
                    launch.strips_over_rows(&main, outputs),
                    partials,
                );
                let entries = match placement.fused {
                    true => self.summing_entries(placement.tiling.steps),
                    false => self.dx_entries(),
                };
                launch.on_grid(entries, &main.grid, args)?;
            }
            if placement.fused && self.sum_count() > 0 {
                let sums = self.sums(views, launch.strips_over_partials(outputs));
                launch.on_grid(
                    &entries::SUM_PARTIALS,
                    &alone.grid,
                    FromPartials { sums, partials },
                )?;
            }
        }
        Ok(())
    }
}

impl NormBackward {
    fn outputs(&self) -> [Option<Array>; 2] {
        [self.dweight, self.dbias]
    }

    fn sum_count(&self) -> usize {
        self.outputs().iter().flatten().count()
    }

    fn dx_entries(&self) -> &'static Entries<Args> {
        match self.norm {
            Norm::Rms => &entries::RMS_DX,
            Norm::Layer => &entries::LAYER_DX,
        }
    }

    fn summing_entries(&self, steps: u32) -> &'static Entries<Args> {
        match (self.norm, steps) {
            (Norm::Rms, 2) => &entries::RMS_BACKWARD,
            (Norm::Rms, 3) => &entries::RMS_BACKWARD_X3,
            (Norm::Rms, _) => &entries::RMS_BACKWARD_X4,
            (Norm::Layer, 2) => &entries::LAYER_BACKWARD,
            (Norm::Layer, _) => &entries::LAYER_BACKWARD_X3,
        }
    }

    #[inline(always)]
    fn args(&self, views: &Views, tiling: Tiling, strips: Strips, partials: [Partials; 2]) -> Args {
        Args {
            tiling,
            saved: self.saved(views),
            weight: views.per_column(self.weight),
            dsum: views.rows(self.dsum),
            dx: views.rows(self.dx),
            rounded_dx: views.rows(self.rounded_dx),
            dweight_partials: partials[0],
            dbias_partials: partials[1],
            sums: self.sums(views, strips),
            weight_offset: offset_for_kernel(self.weight_offset),
        }
    }

    fn saved(&self, views: &Views) -> Saved {
        Saved {
            x: views.rows(self.x),
            dy: views.rows(self.dy),
            mean: views.per_row(self.mean),
            rstd: views.per_row(self.rstd),
            rounding: self.rounding.for_kernel(),
        }
    }

    fn sums(&self, views: &Views, strips: Strips) -> Sums {
        Sums {
            strips,
            dweight: views.per_column(self.dweight),
            dbias: views.per_column(self.dbias),
        }
    }
}
