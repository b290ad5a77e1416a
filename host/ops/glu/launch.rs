//! The checks, profiles and launches of the gated linear units.

use super::raw::{Glu, GluBackward};
use crate::ops::block_scales;
use gpu_kernels::{
    fp8,
    glu::{Args, Sides, entries},
};
use rowfuse_ops::{Kernels, Launch, Problem, Profile, Survey, Views, checks, plan::Work};
use rowfuse_rows::{Alternating, Scalars};
use rowfuse_runtime::{Matrix, Result};

// SAFETY: the body stashes the gate and up.
unsafe impl Kernels for Glu {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        let (name, scales) = ("block_scale_inv", self.block_scale_inv);
        match self.y.dtype.is_fp8() {
            true => _ = checks::present(name, scales, "an FP8 `y` needs it")?,
            false => checks::absent(name, scales, "it is only for an FP8 `y`")?,
        }
        block_scales::describe(scales, self.power_of_two, problem)?;
        self.activation.check()
    }

    fn profile(&self, survey: &Survey) -> Profile {
        profile(survey)
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe { launch.main(&entries::FORWARD, self.args(launch)) }
    }
}

// SAFETY: the body stashes the gate, up and dy.
unsafe impl Kernels for GluBackward {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        // Alternate columns are moved together only in spans that start at column 0.
        if self.dgate.column_stride != 1 {
            problem.fix_columns(1);
        }
        self.activation.check()
    }

    fn profile(&self, survey: &Survey) -> Profile {
        profile(survey)
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let views = &launch.views;
        let args = Args {
            y: views.rows(self.product),
            dy: views.rows(self.dy),
            gradients: sides(views, self.dgate, self.dup),
            ..Glu::new(self.activation, self.gate, self.up, self.dy).args(launch)
        };
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe { launch.main(&entries::BACKWARD, args) }
    }
}

impl Glu {
    fn args(&self, launch: &Launch) -> Args {
        let (activation, limit) = self.activation.for_kernel();
        let views = &launch.views;
        Args {
            tiling: launch.tiling(),
            activation,
            limit,
            inputs: sides(views, self.gate, self.up),
            y: views.rows(self.y),
            dy: views.rows(None),
            gradients: apart(views, None, None),
            fp8: fp8::Args {
                scale: Scalars::ABSENT,
                scale_inv: Scalars::ABSENT,
                row_scale_inv: Scalars::ABSENT,
                amax: Scalars::ABSENT,
                block_scale_inv: views.block_scales(self.block_scale_inv),
                power_of_two: self.power_of_two,
            },
        }
    }
}

/// Background copies cannot skip columns.
fn profile(survey: &Survey) -> Profile {
    let mut profile = Profile::of(Work::Elementwise);
    profile.is_single_pass = survey.problem.column_stride != 1;
    profile
}

fn sides(views: &Views, gate: Matrix, up: Matrix) -> Sides {
    match views.alternating(gate, up) {
        Some(alternating) => Sides {
            alternating,
            ..apart(views, None, None)
        },
        None => apart(views, Some(gate), Some(up)),
    }
}

fn apart(views: &Views, gate: Option<Matrix>, up: Option<Matrix>) -> Sides {
    Sides {
        gate: views.strided(gate),
        up: views.strided(up),
        alternating: Alternating::ABSENT,
    }
}
