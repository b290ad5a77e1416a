//! The forward's checks, profile and launch.

use super::{
    raw::NormForward,
    settings::{Norm, Rounding, offset_for_kernel},
};
use crate::ops::block_scales;
use gpu_kernels::{
    fp8,
    norm::{entries, forward::Args},
};
use rowfuse_ops::{
    Kernels, Launch, Problem, Profile, Schedule, Survey, Views, all_aligned, checks, launch_entry,
    plan::{Keeps, SideWork, Work},
};
use rowfuse_rows::{Bands, Entries, Gathered, RowForm, Rows, Shape, Slabs, Tiling, Transposition};
use rowfuse_runtime::{DType, Error, Matrix, Result};

// SAFETY: the body stashes x and the residual, and may keep the weight and the bias.
unsafe impl Kernels for NormForward {
    const BUILD: &'static str = crate::BUILD;

    #[inline]
    fn describe(&self, problem: &mut Problem) -> Result<()> {
        self.check_settings()?;
        self.check_fp8()?;
        problem.schedule = self.options.schedule;
        if self.needs_gather() {
            (problem.schedule, problem.in_step) = (Schedule::Gather, false);
        }
        block_scales::describe(self.block_scale_inv, self.power_of_two, problem)?;
        problem.distinguish([
            self.norm == Norm::Rms,
            self.rounding == Rounding::Single,
            self.weight_offset == 0.0,
            self.row_scale_inv.is_some(),
            self.row_indices.is_some(),
            self.transposes_whole_sectors(),
        ]);
        Ok(())
    }

    fn profile(&self, survey: &Survey) -> Profile {
        let form = |transposes| {
            let args = |tiling| self.args(&survey.views, tiling, Schedule::Tiled, transposes);
            survey.form_for_one_turn(self.entries(Schedule::Tiled), args)
        };
        let is_light = self.norm == Norm::Rms && !self.y.dtype.is_fp8();
        let mut profile = Profile::of(if is_light { Work::Light } else { Work::Heavy });
        (profile.keeps_spans, profile.can_gather) = (Keeps::WhenPersistent, true);
        profile.looks_ahead = !self.y.dtype.is_fp8();
        profile.holds_in_registers = survey
            .holds_in_registers(self.entries(Schedule::Persistent), |tiling| {
                self.args(&survey.views, tiling, Schedule::Persistent, false)
            });
        profile.has_narrow_entry = form(false).is_some_and(RowForm::is_narrow);
        // Those depend on the rows' alignment, and an invariant plan must not.
        profile.batches = [2, 3, 4].map(|batch| {
            let args = |tiling| self.args(&survey.views, tiling, Schedule::Tiled, false);
            !survey.problem.batch_invariant
                && survey.has_batch(self.entries(Schedule::Tiled), batch, args)
        });
        if self.transposed.is_some() {
            let Problem {
                schedule,
                sm_margin,
                batch_invariant,
                ..
            } = *survey.problem;
            let is_fusable = matches!(schedule, Schedule::Auto | Schedule::Tiled)
                && (sm_margin, batch_invariant) == (0, false)
                && self.transposes_whole_sectors()
                && form(true).is_some();
            profile.side_work = SideWork::Transpose { is_fusable };
        }
        profile
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let (placement, has_rows) = (launch.placement, launch.problem.shape.rows > 0);
        if !has_rows && self.scale_inv.is_none() {
            return Ok(());
        }
        let schedule = placement.plan.schedule;
        let args = Args {
            favours_y: self.transposed.is_some() && all_aligned(16, [Some(self.y)]),
            ..self.args(&launch.views, launch.tiling(), schedule, placement.fused)
        };
        // SAFETY: the placement was made for these operands.
        unsafe {
            launch.on_grid(self.entries(schedule), &placement.grid, args)?;
            if self.transposed.is_some() && has_rows && !placement.fused {
                self.queue_transpose(launch)?;
            }
        }
        Ok(())
    }
}

impl NormForward {
    fn needs_gather(&self) -> bool {
        self.row_indices.is_some() || self.x.flattened().column_stride != 1
    }

    /// Whether a band's part of each transposed row is one sector. Writing half of one is slow.
    fn transposes_whole_sectors(&self) -> bool {
        let is_whole =
            |it: Matrix| (it.address | it.flattened().row_stride as u64).is_multiple_of(32);
        all_aligned(16, [self.transposed]) && self.transposed.is_none_or(is_whole)
    }

    fn check_settings(&self) -> Result<()> {
        checks::not_negative("eps", self.eps)?;
        checks::finite("weight_offset", self.weight_offset)?;
        if self.sum.is_some() {
            checks::present("residual", self.residual, "`sum` is x plus it")?;
        }
        if self.norm == Norm::Rms {
            checks::absent("mean", self.mean, "only LayerNorm has a mean")?;
        }
        if self.needs_gather()
            && !matches!(self.options.schedule, Schedule::Auto | Schedule::Gather)
        {
            return Err(Error::invalid(
                "schedule",
                "only gather takes row indices or a column stride",
            ));
        }
        Ok(())
    }

    fn check_fp8(&self) -> Result<()> {
        if !self.y.dtype.is_fp8() {
            let reason = "it is only for an FP8 `y`";
            checks::absent("transposed", self.transposed, reason)?;
            checks::absent("scale", self.scale, reason)?;
            checks::absent("scale_inv", self.scale_inv, reason)?;
            checks::absent("row_scale_inv", self.row_scale_inv, reason)?;
            checks::absent("block_scale_inv", self.block_scale_inv, reason)?;
            return checks::absent("amax", self.amax, reason);
        }
        if self.block_scale_inv.is_some() {
            checks::absent(
                "row_scale_inv",
                self.row_scale_inv,
                "the scales are for blocks",
            )?;
        }
        if self.row_scale_inv.or(self.block_scale_inv).is_some() {
            let reason = "`row_scale_inv` and `block_scale_inv` ask for dynamic scales";
            checks::absent("scale", self.scale, reason)?;
            checks::absent("scale_inv", self.scale_inv, reason)?;
        } else {
            checks::present(
                "scale",
                self.scale,
                "an FP8 `y` needs it, or `row_scale_inv` or `block_scale_inv`",
            )?;
        }
        let transposed = self.transposed.unwrap_or(self.y);
        checks::dtype("transposed", transposed.dtype, &[self.y.dtype])
    }

    fn entries(&self, schedule: Schedule) -> &'static Entries<Args> {
        match (self.norm, schedule) {
            (Norm::Rms, Schedule::Gather) => &entries::RMS_GATHER,
            (Norm::Rms, Schedule::Persistent) => &entries::RMS_PERSISTENT,
            (Norm::Rms, _) => &entries::RMS_TILED,
            (Norm::Layer, Schedule::Gather) => &entries::LAYER_GATHER,
            (Norm::Layer, Schedule::Persistent) => &entries::LAYER_PERSISTENT,
            (Norm::Layer, _) => &entries::LAYER_TILED,
        }
    }

    #[inline(always)]
    fn args(&self, views: &Views, tiling: Tiling, schedule: Schedule, transposes: bool) -> Args {
        let (x, source) = (views.rows(self.x), self.x.flattened());
        let (x, gathered) = match schedule {
            Schedule::Gather => (Rows::ABSENT, x),
            _ => (x, Rows::ABSENT),
        };
        let mut shape = Shape::new(source.total_rows() as u32, source.columns as u32);
        if source.slabs > 1 {
            shape.slabs = Slabs::of(source.rows as u32);
        }
        let indices = views.indices(self.row_indices);
        Args {
            tiling,
            x,
            // SAFETY: that is x's own shape, and it has been checked to have a row.
            gathered: unsafe { Gathered::new(gathered, shape, source.column_stride, indices) },
            residual: views.rows(self.residual),
            weight: views.per_column(self.weight),
            bias: views.per_column(self.bias),
            y: views.rows(self.y),
            sum: views.rows(self.sum),
            // SAFETY: a plan does this only where the profile allows it, and then has those teams.
            transposed: unsafe { Bands::new(views.bytes(self.transposed.filter(|_| transposes))) },
            mean: views.per_row(self.mean),
            rstd: views.per_row(self.rstd),
            fp8: fp8::Args {
                scale: views.single(self.scale),
                scale_inv: views.single(self.scale_inv),
                row_scale_inv: views.per_row(self.row_scale_inv),
                amax: views.single(self.amax),
                block_scale_inv: views.block_scales(self.block_scale_inv),
                power_of_two: self.power_of_two,
            },
            eps: self.eps,
            weight_offset: offset_for_kernel(self.weight_offset),
            rounding: self.rounding.for_kernel(),
            favours_y: false,
        }
    }

    unsafe fn queue_transpose(&self, launch: &Launch) -> Result<()> {
        let (shape, views) = (launch.problem.shape, &launch.views);
        let aligned = [Some(self.y), self.transposed].map(|it| all_aligned(16, [it]));
        let [source, destination] = [Some(self.y), self.transposed].map(|it| views.bytes(it));
        // SAFETY: the caller has checked the operands, and the grid has the block that the kernel names.
        unsafe {
            let args = Transposition::new(shape, aligned, source, destination);
            let [down, across] = args.tiles();
            let (threads, shared_bytes) = (Transposition::THREADS, Transposition::SHARED_BYTES);
            let grid =
                (launch.placement).side_grid(down.saturating_mul(across), threads, shared_bytes);
            launch_entry(launch.stream, &entries::TRANSPOSE, DType::F32, &grid, args)
        }
    }
}
