//! The plan that an operation gets unless it brings its own.
//!
//! Each task has a list of recipes, the best first, and gets the first that is legal. The thresholds
//! are the winners of sweeps on an H100; `rowfuse bench --autotune -v` repeats one.

use super::{Placement, Plan, Problem, SideWork, Task, recipe::Recipe};
use crate::{DeviceInfo, Schedule};
use gpu_kernels::row::Framing;

/// With up to this many spans for each multiprocessor, the time is one thread's latency.
const LATENCY_BOUND_SPANS: u64 = 1024;
/// With up to this many rows, fetching the weight beside the row beats loading it afterwards.
const FEW_ROWS: u32 = 8;
/// The spans that a thread takes, by the most spans in a row. More spread the cost of its set-up
/// and its reduction; fewer keep the accesses of a warp together.
const STEPS_BY_SPANS: [(u32, u32); 4] = [(8, 1), (512, 2), (2048, 4), (u32::MAX, 8)];
/// The spans that one block takes before a row is spread over a cluster: 32 KB, so that several
/// blocks share a multiprocessor and one reads while another writes.
const BLOCK_SPANS: u32 = 2048;
/// The largest cluster that every GPU with clusters has. Twice that fills only 112 of an H100's
/// 132 multiprocessors.
const USUAL_CLUSTER: u32 = 8;

pub fn default_plan(problem: &Problem, device: &DeviceInfo) -> Plan {
    let problem = &if problem.batch_invariant {
        whatever_the_batch(problem)
    } else {
        *problem
    };
    let legal = |recipe: Recipe| {
        Some(recipe.plan(problem)).filter(|plan| Placement::new(problem, *plan, device).is_ok())
    };
    let schedule = match problem.schedule {
        Schedule::Auto => Schedule::Tiled,
        schedule => schedule,
    };
    let planner = Planner {
        problem,
        device,
        schedule,
        spans: problem.spans(problem.boundary(schedule)),
        legal,
    };
    let on_chip = planner
        .fused()
        .or_else(|| planner.for_latency())
        .or_else(|| planner.persistent())
        .or_else(|| planner.one_turn());
    on_chip.unwrap_or_else(|| planner.looping())
}

/// The problem with nothing left in it that depends on the number of rows, or on where they lie.
fn whatever_the_batch(problem: &Problem) -> Problem {
    let mut problem = Problem {
        framing: Framing::Fixed,
        period: 1,
        ..*problem
    };
    problem.shape.rows = 1 << 20;
    problem
}

struct Planner<'a, F> {
    problem: &'a Problem,
    device: &'a DeviceInfo,
    schedule: Schedule,
    spans: u32,
    legal: F,
}

impl<F: Fn(Recipe) -> Option<Plan>> Planner<'_, F> {
    /// The main kernel does the side work too.
    fn fused(&self) -> Option<Plan> {
        match self.problem.task {
            _ if self.problem.side_work != SideWork::Fusable => None,
            Task::Forward(_) => self.transposing(),
            _ => self.summing(),
        }
    }

    fn transposing(&self) -> Option<Plan> {
        let cluster = self.spans.div_ceil(64).next_power_of_two();
        let fits = self.spans <= BLOCK_SPANS && !self.is_latency_bound();
        fits.then(|| {
            (self.legal)(Recipe::transposing(
                self.problem,
                16,
                cluster.min(USUAL_CLUSTER),
            ))
        })?
    }

    /// Each cluster leaves a row of f32 to add up, so even narrow rows are split over two blocks.
    fn summing(&self) -> Option<Plan> {
        if self.is_latency_bound() && self.spans > 512 {
            return None;
        }
        let least = match self.spans {
            spans if self.is_latency_bound() => (spans / 64).clamp(1, USUAL_CLUSTER),
            ..128 => 1,
            _ => 2,
        };
        let clusters = [1, 2, 4, 8, 16]
            .into_iter()
            .filter(|cluster| *cluster >= least)
            .chain([1]);
        clusters
            .into_iter()
            .find_map(|cluster| self.with_fewer_stages(Recipe::summing(self.problem, cluster)))
    }

    /// One span for each thread.
    fn for_latency(&self) -> Option<Plan> {
        if !self.is_latency_bound() {
            return None;
        }
        let Problem {
            task,
            schedule,
            shape,
            framing,
            ..
        } = *self.problem;
        let keeps_weight = matches!(task, Task::Forward(_))
            && schedule == Schedule::Auto
            && framing == Framing::Aligned
            && shape.rows <= FEW_ROWS;
        let (schedule, threads) = match keeps_weight {
            true => (Schedule::Persistent, 64),
            false if self.spans <= 512 => (self.schedule, 256),
            false => (self.schedule, 512),
        };
        let cluster = self
            .spans
            .div_ceil(threads)
            .next_power_of_two()
            .min(USUAL_CLUSTER);
        (self.legal)(Recipe::one_turn(schedule, 1, cluster))
    }

    /// Where that was asked for, or where a grid of one turn would not serve: with a margin it has
    /// too few blocks, and blocks that only find that they have nothing to do still take time.
    fn persistent(&self) -> Option<Plan> {
        let is_better = self.problem.sm_margin > 0
            || self.problem.task == Task::LossBackward { may_skip: true };
        if self.schedule != Schedule::Persistent && !is_better {
            return None;
        }
        self.clusters_from(self.spans.div_ceil(BLOCK_SPANS))
            .find_map(|cluster| self.with_fewer_stages(Recipe::persistent(4, cluster)))
    }

    fn one_turn(&self) -> Option<Plan> {
        let steps = STEPS_BY_SPANS
            .iter()
            .find(|(spans, _)| self.spans <= *spans)?
            .1;
        // These compute more for each byte, so the set-up has to be spread further.
        let is_heavy = self.problem.fp8 || self.problem.framing != Framing::Aligned;
        let steps = if is_heavy && steps > 1 {
            steps.max(4)
        } else {
            steps
        };
        let least = match self.spans.div_ceil(BLOCK_SPANS) {
            blocks if blocks <= 2 * USUAL_CLUSTER => blocks.min(USUAL_CLUSTER),
            _ => 2 * USUAL_CLUSTER,
        };
        self.clusters_from(least)
            .find_map(|cluster| (self.legal)(Recipe::one_turn(self.schedule, steps, cluster)))
    }

    /// Always legal.
    fn looping(&self) -> Plan {
        let recipe = |cluster| Recipe {
            stages: 0,
            ..Recipe::one_turn(self.schedule, 4, cluster)
        };
        (self.legal)(recipe(USUAL_CLUSTER)).unwrap_or_else(|| recipe(1).plan(self.problem))
    }

    fn is_latency_bound(&self) -> bool {
        let spans = u64::from(self.problem.shape.rows) * u64::from(self.spans);
        spans <= LATENCY_BOUND_SPANS * u64::from(self.device.multiprocessors)
    }

    /// The cluster sizes from `least` up, then the smaller ones for a device that lacks those.
    fn clusters_from(&self, least: u32) -> impl Iterator<Item = u32> {
        let larger = [1, 2, 4, 8, 16]
            .into_iter()
            .filter(move |size| *size >= least);
        larger.chain([8, 4, 2, 1].into_iter().filter(move |size| *size < least))
    }

    /// Gives up a stage, and then half of the teams, where shared memory is short.
    fn with_fewer_stages(&self, recipe: Recipe) -> Option<Plan> {
        let smaller = [(1, recipe.stages), (1, 2), (2, 2), (2, 1)];
        smaller.into_iter().find_map(|(share, stages)| {
            (self.legal)(Recipe {
                stages,
                block_threads: recipe.block_threads / share,
                ..recipe
            })
        })
    }
}
