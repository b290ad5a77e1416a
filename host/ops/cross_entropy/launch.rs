//! The checks, profiles and launches of cross-entropy and its backward.

use super::{
    raw::{CrossEntropy, CrossEntropyBackward, is_per_row},
    settings::{LossOptions, Reduction},
    shard::ClassShard,
};
use gpu_kernels::cross_entropy::{Definition, Summaries, entries, rows, totals};
use rowfuse_ops::{Kernels, Launch, Placement, Problem, Profile, Survey, checks, plan::Work};
use rowfuse_rows::{Entries, Number, Scalars, Softcap, reduce};
use rowfuse_runtime::{Array, DType, Matrix, Result};

/// The workspace holds the denominator, the sum of the class weights, and then each row's loss.
const TOTALS: usize = 2;

// SAFETY: the body stashes the logits.
unsafe impl Kernels for CrossEntropy {
    const BUILD: &'static str = crate::BUILD;

    #[inline]
    fn describe(&self, problem: &mut Problem) -> Result<()> {
        if self.gradient.is_none() {
            checks::absent("upstream", self.upstream, "there is no `gradient` to scale")?;
        }
        if self.loss_options.reduction != Reduction::Mean {
            checks::absent("denominator", self.denominator, "only a mean has one")?;
        }
        if !self.is_reduced() {
            checks::dtype("loss", self.loss.dtype, &[DType::F32])?;
        }
        self.check_shard()?;
        self.common().describe(problem)
    }

    fn profile(&self, _: &Survey) -> Profile {
        let mut profile = Profile::of(Work::Exponential);
        profile.is_single_pass =
            self.gradient.is_none() && self.loss_options.label_smoothing == 0.0;
        profile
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
        // The rows' kernel has no registers to spare for stopping.
        let stops = self.bad_target == Some(Array::STOP);
        let bad_target = views.single(self.bad_target.filter(|_| !stops));
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe {
            let (rows, totals) = self.common().queue_count(launch, self.denominator)?;
            launch.main(
                &entries::CROSS_ENTROPY,
                rows::Args {
                    losses,
                    bad_target,
                    divides_rows: !is_reduced,
                    ..rows
                },
            )?;
            if is_reduced || stops {
                let args = totals::Args {
                    losses,
                    total_loss: views.number(is_reduced.then_some(self.loss)),
                    stops,
                    ..totals
                };
                queue_totals(
                    launch,
                    &entries::SUM_LOSSES,
                    args,
                    launch.problem.shape.rows,
                )?;
            }
        }
        Ok(())
    }
}

// SAFETY: the body stashes the logits.
unsafe impl Kernels for CrossEntropyBackward {
    const BUILD: &'static str = crate::BUILD;

    #[inline]
    fn describe(&self, problem: &mut Problem) -> Result<()> {
        checks::finite("held_upstream", self.held_upstream.unwrap_or(1.0))?;
        problem.distinguish([self.held_upstream.is_some()]);
        self.check_shard()?;
        self.common().describe(problem)
    }

    fn profile(&self, _: &Survey) -> Profile {
        let mut profile = Profile::of(Work::Exponential);
        profile.is_often_idle = self.held_upstream.is_some();
        profile
    }

    fn scratch_values(&self, _: &Placement) -> usize {
        self.common().scratch_values()
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let (holds_gradient, upstream_seen) = (
            self.held_upstream.is_some(),
            launch.views.single(self.upstream_seen),
        );
        if launch.problem.shape.rows == 0 || (holds_gradient && self.upstream.is_none()) {
            return Ok(());
        }
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe {
            let (mut rows, _) = self.common().queue_count(launch, None)?;
            if let Some(sum) = self.class_weight_sum {
                rows.definition.class_weight_sum = launch.views.single(sum);
            }
            launch.main(
                &entries::CROSS_ENTROPY_BACKWARD,
                rows::Args {
                    holds_gradient,
                    upstream_seen,
                    ..rows
                },
            )
        }
    }
}

/// What the forward and the backward have in common.
struct Common<'a> {
    logits: Matrix,
    targets: Array,
    class_weights: Option<Array>,
    lse: Option<Array>,
    gradient: Option<Matrix>,
    upstream: Option<Array>,
    expected_upstream: f32,
    divisor: Option<Array>,
    options: &'a LossOptions,
    shard: Option<ClassShard>,
    /// `others`, `target_logit` and `target_weight`.
    summaries: [&'a Option<Array>; 3],
}

macro_rules! common {
    ($($operation:ty: $expected:ident),*) => {$(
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
                    expected_upstream: self.$expected.unwrap_or(1.0),
                    divisor: self.divisor,
                    options: &self.loss_options,
                    shard: self.shard,
                    summaries: [&self.others, &self.target_logit, &self.target_weight],
                }
            }
        }
    )*};
}

common!(CrossEntropy: expected_upstream, CrossEntropyBackward: held_upstream);

impl CrossEntropy {
    fn is_reduced(&self) -> bool {
        self.loss_options.reduction != Reduction::None
    }
}

impl Common<'_> {
    #[inline]
    fn describe(&self, problem: &mut Problem) -> Result<()> {
        let LossOptions {
            label_smoothing,
            z_loss,
            softcap,
            ..
        } = *self.options;
        checks::value("label_smoothing", label_smoothing, 0.0..=1.0, "from 0 to 1")?;
        checks::not_negative("z_loss", z_loss)?;
        let caps = f32::MIN_POSITIVE..=f32::MAX;
        checks::value(
            "softcap",
            softcap.unwrap_or(1.0),
            caps,
            "finite and positive",
        )?;
        checks::finite("expected_upstream", self.expected_upstream)?;
        if self.options.reduction == Reduction::Mean {
            checks::absent("divisor", self.divisor, "a mean has its own: take the sum")?;
        }
        if let Some(upstream) = self.upstream.filter(|it| it.len != 1) {
            checks::dtype("upstream", upstream.dtype, &[DType::F32])?;
        }
        problem.distinguish([label_smoothing > 0.0, softcap.is_some()]);
        // Each row is cut anew, and no entry relies on rows that are in step.
        (problem.period, problem.in_step) = (1, false);
        Ok(())
    }

    /// Whether the denominator, and the sum of the class weights, have to be counted.
    fn counted(&self) -> [bool; TOTALS] {
        let is_smoothed = self.options.label_smoothing > 0.0;
        [
            self.options.reduction == Reduction::Mean,
            is_smoothed && self.class_weights.is_some() && self.shard.is_none(),
        ]
    }

    fn scratch_values(&self) -> usize {
        TOTALS * usize::from(self.counted().contains(&true))
    }

    /// Queues the counting, if there is any, and returns the arguments of the kernels after it.
    unsafe fn queue_count(
        &self,
        launch: &Launch,
        denominator: Option<Array>,
    ) -> Result<(rows::Args, totals::Args)> {
        let views = &launch.views;
        let total = |index: usize| {
            let value = Array::new(launch.scratch + 4 * index as u64, DType::F32, 1);
            self.counted()[index].then_some(value)
        };
        let definition = Definition {
            targets: views.indices(self.targets),
            classes: ClassShard::or_whole(self.shard, self.logits.columns).for_kernels(),
            class_weights: views.per_column(self.class_weights),
            denominator: views.number(denominator.or(total(0)).or(self.divisor)),
            class_weight_sum: views.single(total(1)),
            ignore_index: self.options.ignore_index,
            smoothing: self.options.label_smoothing,
            z_loss: self.options.z_loss,
            softcap: Softcap::new(self.options.softcap, views.precision()),
        };
        let totals = totals::Args {
            domain: views.domain(),
            definition,
            losses: Scalars::ABSENT,
            total_loss: Number::ABSENT,
            blocks: 1,
            is_mean: self.counted()[0],
            empty_mean_is_zero: self.options.empty_mean_is_zero,
            stops: false,
        };
        if self.counted().contains(&true) {
            let shape = launch.problem.shape;
            let values = shape.rows.max(u32::from(self.counted()[1]) * shape.columns);
            // SAFETY: the caller has checked the operands, and the scratch has room for the totals.
            unsafe { queue_totals(launch, &entries::COUNT_TARGETS, totals, values)? };
        }
        let [others, target_logit, target_weight] = self.summaries.map(|it| views.per_row(*it));
        let rows = rows::Args {
            tiling: launch.tiling(),
            definition,
            logits: views.rows(self.logits),
            gradient: views.rows(self.gradient),
            upstream: views.number(self.upstream.filter(|_| !is_per_row(self.upstream))),
            upstream_of_rows: views.per_row(self.upstream.filter(|_| is_per_row(self.upstream))),
            losses: Scalars::ABSENT,
            lse: views.per_row(self.lse),
            summaries: Summaries {
                others,
                target_logit,
                target_weight,
            },
            bad_target: Scalars::ABSENT,
            upstream_seen: Scalars::ABSENT,
            expected_upstream: self.expected_upstream,
            holds_gradient: false,
            divides_rows: false,
        };
        Ok((rows, totals))
    }
}

/// In one block with a thread for each value as far as that goes, or for many values a cluster of them.
unsafe fn queue_totals(
    launch: &Launch,
    entries: &Entries<totals::Args>,
    args: totals::Args,
    values: u32,
) -> Result<()> {
    let block = [values.clamp(1, 1024).next_multiple_of(32), 1];
    let in_blocks = |blocks| {
        let grid =
            (launch.placement).side_grid(blocks, block, reduce::scratch_bytes(block, blocks));
        // SAFETY: the caller vouches for the arguments, and this is their grid.
        unsafe {
            launch.on_grid(
                entries,
                &grid.with_cluster(blocks),
                totals::Args { blocks, ..args },
            )
        }
    };
    match in_blocks(if values > 8192 {
        launch.placement.side_cluster()
    } else {
        1
    }) {
        Err(error) if error.is_cluster_too_large() => in_blocks(1),
        launched => launched,
    }
}
