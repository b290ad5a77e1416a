//! Cross-entropy and its backward.

use super::{
    Kernels,
    checks::{self, CommonShape, F32, FLOATS, INDICES},
    overlap::{Regions, Role},
    views::{self, Views},
};
use crate::{
    DType, LaunchOptions, LossOptions, Reduction, Result, Stream,
    plan::{Placement, Problem, Task},
    raw::{Array, CrossEntropy, CrossEntropyBackward, Matrix},
};
use gpu_kernels::{
    cross_entropy::{Definition, rows, totals},
    entries,
    entry::Grid,
    reduce,
    row::{Scalars, Shape},
};

/// The workspace holds the denominator, the sum of the class weights, and then each row's loss.
const TOTALS: usize = 2;

/// What the forward and the backward have in common.
struct Common<'a> {
    logits: &'a Matrix,
    targets: &'a Array,
    class_weights: &'a Option<Array>,
    lse: Option<Array>,
    gradient: Option<&'a Matrix>,
    upstream: &'a Option<Array>,
    loss_options: &'a LossOptions,
}

impl<'a> Common<'a> {
    fn problem(&self, task: Task, options: &LaunchOptions) -> Result<Problem> {
        let mut shape = CommonShape::of("logits", self.logits)?;
        let (dtype, rows) = (self.logits.dtype, shape.rows());
        shape.matrix("logits", Some(self.logits), FLOATS)?;
        shape.matrix("gradient", self.gradient, &[dtype])?;
        checks::array("targets", Some(*self.targets), rows, INDICES)?;
        checks::array(
            "class_weights",
            *self.class_weights,
            shape.columns(),
            &[dtype, DType::F32],
        )?;
        checks::array("lse", self.lse, rows, F32)?;
        checks::array(
            "upstream",
            *self.upstream,
            if self.has_single_upstream() { 1 } else { rows },
            F32,
        )?;
        let LossOptions {
            label_smoothing,
            z_loss,
            softcap,
            ..
        } = *self.loss_options;
        checks::value("label_smoothing", label_smoothing, 0.0..=1.0, "from 0 to 1")?;
        checks::not_negative("z_loss", z_loss)?;
        let caps = f32::MIN_POSITIVE..=f32::MAX;
        checks::value(
            "softcap",
            softcap.unwrap_or(1.0),
            caps,
            "finite and positive",
        )?;

        let (matrices, vectors) = ([self.gradient], [self.class_weights.as_ref()]);
        let cut = views::cut(self.logits, matrices, vectors, options.batch_invariant);
        Ok(Problem {
            framing: cut.framing,
            is_heavy: softcap.is_some() || label_smoothing > 0.0 || self.class_weights.is_some(),
            ..Problem::new(task, dtype, shape.0, options)
        })
    }

    fn has_single_upstream(&self) -> bool {
        self.upstream.is_some_and(|upstream| upstream.len == 1)
    }

    fn add_inputs(&self, regions: &mut Regions<'a>) -> Result<()> {
        regions.add("logits", Role::Replaceable, Some(self.logits))?;
        regions.add("targets", Role::Input, Some(self.targets))?;
        regions.add("class_weights", Role::Input, self.class_weights.as_ref())?;
        regions.add("upstream", Role::Input, self.upstream.as_ref())
    }

    /// Whether the denominator, and the sum of the class weights, have to be counted.
    fn counted(&self) -> [bool; TOTALS] {
        let is_smoothed = self.loss_options.label_smoothing > 0.0;
        [
            self.loss_options.reduction == Reduction::Mean,
            is_smoothed && self.class_weights.is_some(),
        ]
    }

    /// Queues the counting, if there is any, and returns the arguments of the kernels after it.
    unsafe fn queue_count(
        &self,
        stream: &Stream,
        views: &Views,
        placement: &Placement,
        scratch: u64,
    ) -> Result<(rows::Args, totals::Args)> {
        let total = |index: usize| {
            let value = Array::new(scratch + 4 * index as u64, DType::F32, 1);
            views.single(self.counted()[index].then_some(value))
        };
        let definition = Definition {
            targets: views.indices(Some(*self.targets)),
            class_weights: views.rows(self.class_weights.as_ref()),
            denominator: total(0),
            class_weight_sum: total(1),
            ignore_index: self.loss_options.ignore_index,
            smoothing: self.loss_options.label_smoothing,
            z_loss: self.loss_options.z_loss,
            softcap: self.loss_options.softcap.unwrap_or(0.0),
        };
        let totals = totals::Args {
            shape: placement.layout.shape,
            definition,
            losses: Scalars::ABSENT,
            total_loss: Scalars::ABSENT,
            empty_mean_is_zero: self.loss_options.empty_mean_is_zero,
        };
        if self.counted().contains(&true) {
            let grid = totals_grid(placement, &totals.shape, self.counted()[1]);
            // SAFETY: the caller has checked the operands, and `scratch` has room for the totals.
            unsafe { stream.launch(&entries::COUNT_TARGETS, self.logits.dtype, &grid, &totals)? };
        }
        let rows = rows::Args {
            layout: placement.layout,
            definition,
            logits: views.rows(Some(self.logits)),
            gradient: views.rows(self.gradient),
            upstream: match self.has_single_upstream() {
                true => views.single(*self.upstream),
                false => views.per_row(*self.upstream),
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
fn totals_grid(placement: &Placement, shape: &Shape, over_classes: bool) -> Grid {
    let values = shape.rows.max(u32::from(over_classes) * shape.columns);
    let threads = values.clamp(1, 1024).next_multiple_of(32);
    placement.side_grid(1, [threads, 1], reduce::BLOCK_SCRATCH_BYTES)
}

impl CrossEntropy {
    fn common(&self) -> Common<'_> {
        Common {
            logits: &self.logits,
            targets: &self.targets,
            class_weights: &self.class_weights,
            lse: self.lse,
            gradient: self.gradient.as_ref(),
            upstream: &self.upstream,
            loss_options: &self.loss_options,
        }
    }

    fn is_reduced(&self) -> bool {
        self.loss_options.reduction != Reduction::None
    }
}

impl Kernels for CrossEntropy {
    fn problem(&self) -> Result<Problem> {
        let task = Task::Loss {
            gradient: self.gradient.is_some(),
        };
        let problem = self.common().problem(task, &self.options)?;
        let losses = if self.is_reduced() {
            1
        } else {
            self.targets.len
        };
        checks::array("loss", Some(self.loss), losses, F32)?;
        checks::array("bad_target", self.bad_target, 1, &[DType::I32])?;
        if self.gradient.is_none() {
            checks::absent("upstream", self.upstream, "there is no `gradient` to scale")?;
        }
        Ok(problem)
    }

    fn launch_options(&self) -> &LaunchOptions {
        &self.options
    }

    fn regions<'a>(&'a self, regions: &mut Regions<'a>) -> Result<()> {
        self.common().add_inputs(regions)?;
        regions.add("gradient", Role::Replacing, self.gradient.as_ref())?;
        regions.add("loss", Role::Output, Some(&self.loss))?;
        regions.add("lse", Role::Output, self.lse.as_ref())?;
        regions.add("bad_target", Role::Output, self.bad_target.as_ref())
    }

    fn scratch(&self, _: &Problem, _: &Placement) -> (Option<Array>, usize) {
        let values = match self.is_reduced() {
            true => TOTALS + self.targets.len,
            false => TOTALS * usize::from(self.common().counted().contains(&true)),
        };
        (self.workspace, values)
    }

    unsafe fn queue(
        &self,
        stream: &Stream,
        problem: &Problem,
        placement: &Placement,
        scratch: u64,
    ) -> Result<()> {
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe {
            let views = Views::new(problem.dtype, &problem.shape);
            let (rows, totals) = self
                .common()
                .queue_count(stream, &views, placement, scratch)?;
            let unreduced = Array::new(scratch + 4 * TOTALS as u64, DType::F32, self.targets.len);
            let losses = views.per_row(Some(if self.is_reduced() {
                unreduced
            } else {
                self.loss
            }));
            if problem.shape.rows > 0 {
                let args = rows::Args {
                    losses,
                    bad_target: views.single(self.bad_target),
                    ..rows
                };
                stream.launch(
                    &entries::CROSS_ENTROPY,
                    problem.dtype,
                    &placement.grid,
                    &args,
                )?;
            }
            if self.is_reduced() {
                let args = totals::Args {
                    losses,
                    total_loss: views.single(Some(self.loss)),
                    ..totals
                };
                let grid = totals_grid(placement, &problem.shape, false);
                stream.launch(&entries::SUM_LOSSES, DType::F32, &grid, &args)?;
            }
        }
        Ok(())
    }
}

impl CrossEntropyBackward {
    fn common(&self) -> Common<'_> {
        Common {
            logits: &self.logits,
            targets: &self.targets,
            class_weights: &self.class_weights,
            lse: Some(self.lse),
            gradient: Some(&self.gradient),
            upstream: &self.upstream,
            loss_options: &self.loss_options,
        }
    }
}

impl Kernels for CrossEntropyBackward {
    fn problem(&self) -> Result<Problem> {
        let task = Task::LossBackward {
            may_skip: self.holds_unit_gradient,
        };
        self.common().problem(task, &self.options)
    }

    fn launch_options(&self) -> &LaunchOptions {
        &self.options
    }

    fn regions<'a>(&'a self, regions: &mut Regions<'a>) -> Result<()> {
        self.common().add_inputs(regions)?;
        regions.add("lse", Role::Input, Some(&self.lse))?;
        // Memory that holds the gradient no longer holds the logits.
        let role = if self.holds_unit_gradient {
            Role::Output
        } else {
            Role::Replacing
        };
        regions.add("gradient", role, Some(&self.gradient))
    }

    fn scratch(&self, _: &Problem, _: &Placement) -> (Option<Array>, usize) {
        (
            self.workspace,
            TOTALS * usize::from(self.common().counted().contains(&true)),
        )
    }

    unsafe fn queue(
        &self,
        stream: &Stream,
        problem: &Problem,
        placement: &Placement,
        scratch: u64,
    ) -> Result<()> {
        let holds_unit_gradient = self.holds_unit_gradient;
        if problem.shape.rows == 0 || (holds_unit_gradient && self.upstream.is_none()) {
            return Ok(());
        }
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe {
            let views = Views::new(problem.dtype, &problem.shape);
            let (rows, _) = self
                .common()
                .queue_count(stream, &views, placement, scratch)?;
            let args = rows::Args {
                holds_unit_gradient,
                ..rows
            };
            stream.launch(
                &entries::CROSS_ENTROPY_BACKWARD,
                problem.dtype,
                &placement.grid,
                &args,
            )
        }
    }
}
