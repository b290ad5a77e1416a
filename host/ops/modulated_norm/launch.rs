//! The checks, profiles and launches of the modulated norms.

use super::raw::{ModulatedNorm, ModulatedNormBackward};
use crate::{
    Norm, Rounding,
    ops::{
        fused_backward::{FusedBackward, in_rows, without_sums},
        norm::{check_saved_mean, weighting},
    },
};
use gpu_kernels::{
    fused_backward,
    modulated_norm::{Args, entries},
};
use rowfuse_ops::{
    Kernels, Launch, Placement, Problem, Profile, Survey, Views, all_aligned, checks,
};
use rowfuse_rows::{Framing, Nested, Rows};
use rowfuse_runtime::{Array, Matrix, Result};

// SAFETY: the body stashes x, and a modulation that is for each row.
unsafe impl Kernels for ModulatedNorm {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        checks::not_negative("eps", self.eps)?;
        if self.norm == Norm::Rms {
            checks::absent("mean", self.mean, "only LayerNorm has a mean")?;
        }
        self.describe_modulation(problem)
    }

    fn profile(&self, _: &Survey) -> Profile {
        let mut profile = Profile::default();
        profile.batches = [true, false, false];
        profile
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let views = &launch.views;
        let norm = without_sums(views, launch.tiling(), [self.mean, self.rstd]);
        let entries = match self.norm {
            Norm::Rms => &entries::RMS_FORWARD,
            Norm::Layer => &entries::LAYER_FORWARD,
        };
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe { launch.main(entries, self.args(views, norm)) }
    }
}

// SAFETY: the body stashes x, dy and the statistics, keeps the weight and the bias, and stashes or keeps
// the scale.
unsafe impl Kernels for ModulatedNormBackward {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        check_saved_mean(self.norm, self.mean)?;
        let (forward, samples) = (self.forward(), self.scale.total_rows());
        forward.describe_modulation(problem)?;
        for (name, gradient) in [("dscale", self.dscale), ("dshift", self.dshift)] {
            let len = samples * self.x.columns;
            gradient.map_or(Ok(()), |it| checks::length(name, it.len, len))?;
        }
        // A team keeps its sample's scale, even where that has no gradient.
        problem.sum_in_sections(if forward.is_per_row() {
            1
        } else {
            samples as u32
        });
        if !all_aligned(problem.lanes() as usize, [self.dscale, self.dshift]) {
            problem.framing = Framing::Fixed;
        }
        problem.distinguish([self.dscale.is_some(), self.dshift.is_some()]);
        Ok(())
    }

    fn profile(&self, survey: &Survey) -> Profile {
        self.fused(self.forward().is_per_row(), |it| it.profile(survey))
    }

    fn scratch_values(&self, placement: &Placement) -> usize {
        self.fused(self.forward().is_per_row(), |it| {
            it.scratch_values(placement)
        })
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let is_per_row = self.forward().is_per_row();
        // SAFETY: the caller makes the same promise.
        self.fused(is_per_row, |it| unsafe { it.queue(launch) })?;
        if is_per_row {
            return Ok(());
        }
        let (all_rows, grid) = (launch.views.one_section(), &launch.placement.sums_of_all);
        // SAFETY: as above, and that is the grid for one section.
        self.fused(true, |it| unsafe { it.queue_sums(launch, all_rows, grid) })
    }
}

impl ModulatedNorm {
    /// This form has plans of its own, which would give a sample of one row other bits than a longer one.
    fn is_per_row(&self) -> bool {
        self.scale.total_rows() == self.x.total_rows() && !self.options.batch_invariant
    }

    fn describe_modulation(&self, problem: &mut Problem) -> Result<()> {
        checks::finite("weight_offset", self.weight_offset)?;
        let samples = self.scale.total_rows();
        checks::divides("scale", samples, self.x.total_rows(), "rows")?;
        checks::at_most_rows("scale", samples)?;
        let mut slots = 0;
        for (name, table) in [("scale", Some(self.scale)), ("shift", self.shift)] {
            if let Some(table) = &table {
                checks::size(name, table, samples, self.x.columns)?;
                checks::no_batches(name, table)?;
            }
            slots += problem.slots_for(table);
        }
        match self.is_per_row() {
            true => problem.staged_slots += slots,
            false => problem.kept_slots += slots,
        }
        problem.distinguish([
            self.norm == Norm::Rms,
            self.rounding == Rounding::Single,
            self.is_per_row(),
        ]);
        Ok(())
    }

    /// With each of its rows repeated for all that it serves.
    fn for_each_row(&self, views: &Views, table: Option<Matrix>) -> Nested {
        let rows = self.x.total_rows();
        let repeated = table.map(Matrix::flattened).map(|table| {
            let each = rows.checked_div(table.total_rows()).unwrap_or(0);
            Matrix::new(table.address, table.dtype, each, table.columns)
                .with_row_stride(0)
                .with_slabs(table.rows, table.row_stride)
                .with_batches(table.slabs, table.slab_stride)
        });
        views.nested(repeated, rows)
    }

    fn args(&self, views: &Views, norm: fused_backward::Args) -> Args {
        Args {
            eps: self.eps,
            weighting: weighting(self.weight_offset, self.rounding),
            is_per_row: self.is_per_row(),
            sums_parameters: false,
            x: views.rows(self.x),
            y: views.rows(self.y),
            scale: self.for_each_row(views, Some(self.scale)),
            shift: self.for_each_row(views, self.shift),
            weight: views.per_column(self.weight),
            bias: views.per_column(self.bias),
            norm,
            dy: Rows::ABSENT,
            dx: Rows::ABSENT,
            dscale: Nested::ABSENT,
            dshift: Nested::ABSENT,
        }
    }
}

impl ModulatedNormBackward {
    fn forward(&self) -> ModulatedNorm {
        ModulatedNorm {
            weight: self.weight,
            weight_offset: self.weight_offset,
            bias: self.bias,
            rounding: self.rounding,
            options: self.options,
            ..ModulatedNorm::new(self.norm, self.x, self.scale, self.dx, 0.0)
        }
    }

    /// Its sums are dweight and dbias with `sums_parameters`, and else dscale and dshift.
    fn fused<T>(&self, sums_parameters: bool, work: impl FnOnce(FusedBackward<Args>) -> T) -> T {
        let forward = self.forward();
        let as_rows =
            |array: Option<Array>| in_rows(array, self.x.columns).filter(|it| it.rows > 0);
        let of_each_row = |array| as_rows(array).filter(|_| forward.is_per_row());
        let (with_sums, dx) = match self.norm {
            Norm::Rms => (&entries::RMS_WITH_SUMS, &entries::RMS_DX),
            Norm::Layer => (&entries::LAYER_WITH_SUMS, &entries::LAYER_DX),
        };
        work(FusedBackward {
            with_sums,
            dx,
            sums: &entries::SUMS,
            statistics: [self.mean, Some(self.rstd)],
            outputs: match sums_parameters {
                true => [self.dweight, self.dbias].map(as_rows),
                false => [self.dscale, self.dshift].map(as_rows),
            },
            interleaved: false,
            args: &|views, norm| Args {
                sums_parameters,
                dy: views.rows(self.dy),
                dx: views.rows(self.dx),
                dscale: forward.for_each_row(views, of_each_row(self.dscale)),
                dshift: forward.for_each_row(views, of_each_row(self.dshift)),
                ..forward.args(views, norm)
            },
        })
    }
}
