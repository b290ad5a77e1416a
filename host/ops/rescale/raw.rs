//! The operands and the launch of a rescaling.

use crate::safe::declare;
use gpu_kernels::rescale::{Args, RESCALE};
use rowfuse_ops::{Kernels, Launch, Problem, Profile, Survey, plan::Work};
use rowfuse_runtime::{Array, Matrix, Result};

declare! {
    /// `y = x * factor`, in f32 and rounded once. It applies an upstream gradient to gradients that were
    /// computed ahead of it. In place, a factor of 1 touches no memory.
    pub struct Rescale as it {
        required {
            /// In y's type or f32.
            x: Matrix = Read(Rows, ElementOrF32).in_place();
            /// One f32.
            factor: Array = Read(One, F32);
            /// The output: f32, f16 or bf16. It may be `x` itself.
            y: Matrix = Write(Rows, Element).leader().in_place();
        }
        optional {}
    }
}

impl Rescale {
    fn is_in_place(&self) -> bool {
        self.x.flattened() == self.y.flattened()
    }
}

// SAFETY: the body stashes x.
unsafe impl Kernels for Rescale {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        problem.distinguish([self.is_in_place()]);
        Ok(())
    }

    fn profile(&self, _: &Survey) -> Profile {
        let mut profile = Profile::of(Work::Light);
        (profile.registers, profile.is_often_idle) = (80, self.is_in_place());
        profile
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let args = Args {
            tiling: launch.tiling(),
            is_in_place: self.is_in_place(),
            factor: launch.views.single(self.factor),
            x: launch.views.rows(self.x),
            y: launch.views.rows(self.y),
        };
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe { launch.main(&RESCALE, args) }
    }
}
