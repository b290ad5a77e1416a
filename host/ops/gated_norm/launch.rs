//! The checks, profiles and launches of the gated norm. To the kernels, each group is a row.

use super::raw::{GatedNorm, GatedNormBackward};
use crate::ops::{
    fused_backward::{FusedBackward, in_rows, without_sums},
    norm::weighting,
};
use gpu_kernels::{
    fused_backward,
    gated_norm::{Args, entries},
};
use rowfuse_ops::{
    Extent, Kernels, Launch, Operands, Placement, Problem, Profile, Survey, Views, checks,
    plan::Work,
};
use rowfuse_rows::Rows;
use rowfuse_runtime::{Matrix, Result};

// SAFETY: the body stashes x and the gate.
unsafe impl Kernels for GatedNorm {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        checks::not_negative("eps", self.eps)?;
        self.describe_groups(self, problem)
    }

    fn profile(&self, _: &Survey) -> Profile {
        Profile::of(Work::Light)
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let views = &launch.views;
        let norm = without_sums(views, launch.tiling(), [None, self.rstd]);
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe { launch.main(&entries::FORWARD, self.args(views, norm)) }
    }
}

// SAFETY: the body stashes x, the gate, dy and rstd, and keeps the weight.
unsafe impl Kernels for GatedNormBackward {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        self.forward().describe_groups(self, problem)?;
        problem.sum_in_sections(self.groups as u32);
        problem.distinguish([self.dweight.is_some()]);
        Ok(())
    }

    fn profile(&self, survey: &Survey) -> Profile {
        self.fused(|it| it.profile(survey))
    }

    fn scratch_values(&self, placement: &Placement) -> usize {
        self.fused(|it| it.scratch_values(placement))
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        self.fused(|it| unsafe { it.queue(launch) })
    }
}

impl GatedNorm {
    fn describe_groups(&self, operation: &impl Operands, problem: &mut Problem) -> Result<()> {
        checks::finite("weight_offset", self.weight_offset)?;
        if self.groups <= 1 {
            return Ok(());
        }
        let rows = self.x.total_rows();
        let width = checks::divides("groups", self.groups, self.x.columns, "columns")?;
        operation.each_operand(|operand, matrix| match (operand.extent, matrix) {
            (Extent::Rows, Some(matrix)) => checks::evenly_spaced(operand.name, &matrix),
            (Extent::List, Some(rstd)) => checks::length("rstd", rstd.columns, rows * self.groups),
            _ => Ok(()),
        })?;
        problem.reshape("groups", [rows, self.groups, width])
    }

    fn width(&self) -> usize {
        self.x.columns / self.groups.max(1)
    }

    fn by_group(&self, views: &Views, matrix: Matrix) -> Rows {
        if self.groups <= 1 {
            return views.rows(matrix);
        }
        let whole = matrix.flattened();
        let groups = Matrix::new(whole.address, whole.dtype, self.groups, self.width());
        views.rows(groups.with_slabs(whole.rows, whole.row_stride))
    }

    fn args(&self, views: &Views, norm: fused_backward::Args) -> Args {
        let in_every_row = |weight| {
            let mut weights = Matrix::from(weight).with_row_stride(0);
            weights.rows = self.x.total_rows();
            self.by_group(views, weights)
        };
        Args {
            is_gate_first: self.gate_first,
            eps: self.eps,
            weighting: weighting(self.weight_offset, self.rounding),
            x: self.by_group(views, self.x),
            gate: self.by_group(views, self.gate),
            weight: self.weight.map_or(Rows::ABSENT, in_every_row),
            y: self.by_group(views, self.y),
            norm,
            dy: Rows::ABSENT,
            dx: Rows::ABSENT,
            dgate: Rows::ABSENT,
        }
    }
}

impl GatedNormBackward {
    fn forward(&self) -> GatedNorm {
        GatedNorm {
            gate_first: self.gate_first,
            groups: self.groups,
            weight: self.weight,
            weight_offset: self.weight_offset,
            rounding: self.rounding,
            ..GatedNorm::new(self.x, self.gate, self.dx, 0.0)
        }
    }

    fn fused<T>(&self, work: impl FnOnce(FusedBackward<Args>) -> T) -> T {
        let forward = self.forward();
        work(FusedBackward {
            with_sums: &entries::WITH_SUMS,
            dx: &entries::DX,
            sums: &entries::SUMS,
            statistics: [None, Some(self.rstd)],
            outputs: [in_rows(self.dweight, forward.width()), None],
            interleaved: true,
            args: &|views, norm| Args {
                dy: forward.by_group(views, self.dy),
                dx: forward.by_group(views, self.dx),
                dgate: forward.by_group(views, self.dgate),
                ..forward.args(views, norm)
            },
        })
    }
}
