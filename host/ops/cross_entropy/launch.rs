//! The checks, profiles and launches of cross-entropy and its backward.

use super::{
    raw::{CrossEntropy, CrossEntropyBackward, is_per_row},
    settings::{LossOptions, Reduction},
};
use gpu_kernels::cross_entropy::{Definition, entries, rows, totals};
use rowfuse_ops::{
    Kernels, Launch, Placement, Problem, Profile, Survey, checks, launch_entry, plan::Work,
};
use rowfuse_rows::{Scalars, reduce};
use rowfuse_runtime::{Array, DType, Grid, Matrix, Result};

/// The workspace holds the denominator, the sum of the class weights, and then each row's loss.
const TOTALS: usize = 2;

// SAFETY: the body stashes the logits.
unsafe impl Kernels for CrossEntropy {
    const BUILD: &'static str = gpu_kernels::BUILD;

    #[inline]
    fn describe(&self, problem: &mut Problem) -> Result<()> {
        if self.gradient.is_none() {
            checks::absent("upstream", self.upstream, "there is no `gradient` to scale")?;
        }
        describe(&self.loss_options, problem)
    }

    fn profile(&self, _: &Survey) -> Profile {
        Profile::of(Work::Exponential)
    }

    fn scratch_values(&self, _: &Placement) -> usize {
        match self.is_reduced() {
            true => TOTALS + self.targets.len,
            false => self.common().scratch_values(),
        }
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let (views, is_reduced) = (&launch.views, self.is_reduced());
        let unreduced = Array::new(
            launch.scratch + 4 * TOTALS as u64,
            DType::F32,
            self.targets.len,
        );
        let losses = views.per_row(if is_reduced { unreduced } else { self.loss });
        let bad_target = views.single(self.bad_target);
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe {
            let (rows, totals) = self.common().queue_count(launch)?;
            launch.main(
                &entries::CROSS_ENTROPY,
                rows::Args {
                    losses,
                    bad_target,
                    ..rows
                },
            )?;
            if is_reduced {
                let args = totals::Args {
                    losses,
                    total_loss: views.single(self.loss),
                    ..totals
                };
                let grid = totals_grid(launch, false);
                launch_entry(launch.stream, &entries::SUM_LOSSES, DType::F32, &grid, args)?;
            }
        }
        Ok(())
    }
}

// SAFETY: the body stashes the logits.
unsafe impl Kernels for CrossEntropyBackward {
    const BUILD: &'static str = gpu_kernels::BUILD;

    #[inline]
    fn describe(&self, problem: &mut Problem) -> Result<()> {
        problem.distinguish([self.holds_unit_gradient]);
        describe(&self.loss_options, problem)
    }

    fn profile(&self, _: &Survey) -> Profile {
        let mut profile = Profile::of(Work::Exponential);
        profile.is_often_idle = self.holds_unit_gradient;
        profile
    }

    fn scratch_values(&self, _: &Placement) -> usize {
        self.common().scratch_values()
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let holds_unit_gradient = self.holds_unit_gradient;
        if launch.problem.shape.rows == 0 || (holds_unit_gradient && self.upstream.is_none()) {
            return Ok(());
        }
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe {
            let (rows, _) = self.common().queue_count(launch)?;
            launch.main(
                &entries::CROSS_ENTROPY_BACKWARD,
                rows::Args {
                    holds_unit_gradient,
                    ..rows
                },
            )
        }
    }
}

#[inline]
fn describe(options: &LossOptions, problem: &mut Problem) -> Result<()> {
    let LossOptions {
        label_smoothing,
        z_loss,
        softcap,
        ..
    } = *options;
    checks::value("label_smoothing", label_smoothing, 0.0..=1.0, "from 0 to 1")?;
    checks::not_negative("z_loss", z_loss)?;
    let caps = f32::MIN_POSITIVE..=f32::MAX;
    checks::value(
        "softcap",
        softcap.unwrap_or(1.0),
        caps,
        "finite and positive",
    )?;
    problem.distinguish([label_smoothing > 0.0, softcap.is_some()]);
    // Each row is cut anew, and no entry relies on rows that are in step.
    (problem.period, problem.in_step) = (1, false);
    Ok(())
}

/// What the forward and the backward have in common.
struct Common<'a> {
    logits: Matrix,
    targets: Array,
    class_weights: Option<Array>,
    lse: Option<Array>,
    gradient: Option<Matrix>,
    upstream: Option<Array>,
    options: &'a LossOptions,
}

macro_rules! common {
    ($($operation:ty),*) => {$(
        impl $operation {
            #[inline(always)]
            fn common(&self) -> Common<'_> {
                Common {
                    logits: self.logits,
                    targets: self.targets,
                    class_weights: self.class_weights,
                    lse: self.lse.into(),
                    gradient: self.gradient.into(),
                    upstream: self.upstream,
                    options: &self.loss_options,
                }
            }
        }
    )*};
}

common!(CrossEntropy, CrossEntropyBackward);

impl CrossEntropy {
    fn is_reduced(&self) -> bool {
        self.loss_options.reduction != Reduction::None
    }
}

impl Common<'_> {
    /// Whether the denominator, and the sum of the class weights, have to be counted.
    fn counted(&self) -> [bool; TOTALS] {
        let is_smoothed = self.options.label_smoothing > 0.0;
        [
            self.options.reduction == Reduction::Mean,
            is_smoothed && self.class_weights.is_some(),
        ]
    }

    fn scratch_values(&self) -> usize {
        TOTALS * usize::from(self.counted().contains(&true))
    }

    /// Queues the counting, if there is any, and returns the arguments of the kernels after it.
    unsafe fn queue_count(&self, launch: &Launch) -> Result<(rows::Args, totals::Args)> {
        let views = &launch.views;
        let total = |index: usize| {
            let value = Array::new(launch.scratch + 4 * index as u64, DType::F32, 1);
            views.single(self.counted()[index].then_some(value))
        };
        let definition = Definition {
            targets: views.indices(self.targets),
            class_weights: views.per_column(self.class_weights),
            denominator: total(0),
            class_weight_sum: total(1),
            ignore_index: self.options.ignore_index,
            smoothing: self.options.label_smoothing,
            z_loss: self.options.z_loss,
            softcap: self.options.softcap.unwrap_or(0.0),
        };
        let totals = totals::Args {
            domain: views.domain(),
            definition,
            losses: Scalars::ABSENT,
            total_loss: Scalars::ABSENT,
            empty_mean_is_zero: self.options.empty_mean_is_zero,
        };
        if self.counted().contains(&true) {
            let grid = totals_grid(launch, self.counted()[1]);
            // SAFETY: the caller has checked the operands, and the scratch has room for the totals.
            unsafe { launch.on_grid(&entries::COUNT_TARGETS, &grid, totals)? };
        }
        let rows = rows::Args {
            tiling: launch.tiling(),
            definition,
            logits: views.rows(self.logits),
            gradient: views.rows(self.gradient),
            upstream: match is_per_row(self.upstream) {
                true => views.per_row(self.upstream),
                false => views.single(self.upstream),
            },
            losses: Scalars::ABSENT,
            lse: views.per_row(self.lse),
            bad_target: Scalars::ABSENT,
            holds_unit_gradient: false,
        };
        Ok((rows, totals))
    }
}

/// One block, with a thread for each value as far as that goes.
fn totals_grid(launch: &Launch, over_classes: bool) -> Grid {
    let shape = launch.problem.shape;
    let values = shape.rows.max(u32::from(over_classes) * shape.columns);
    let threads = values.clamp(1, 1024).next_multiple_of(32);
    (launch.placement).side_grid(1, [threads, 1], reduce::BLOCK_SCRATCH_BYTES)
}
