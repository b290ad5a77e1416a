//! The plan that an operation gets unless it brings its own.
//!
//! Each task has a list of recipes, the best first, and gets the first that is legal. The thresholds
//! are the winners of sweeps on an H100; `rowfuse bench --autotune -v` repeats one.

use super::{
    MAX_BLOCK_THREADS, Placement, Plan, Problem, SideWork, Task,
    recipe::{CLUSTERS, Recipe, team_threads},
};
use crate::{DeviceInfo, Schedule};
use gpu_kernels::{device::WARP_SIZE, row::Framing};

/// With up to this many spans for each multiprocessor, the time is one thread's latency.
const LATENCY_BOUND_SPANS: u64 = 1024;
/// With up to this many, the GPU is mostly idle, and a row is best spread as thinly as it goes.
const NEARLY_IDLE_SPANS: u64 = 256;
/// With up to this many, a backward has only a few turns, and small blocks start and end sooner.
const FEW_TURNS_SPANS: u64 = 6144;
/// Clusters of 16 fill only 112 of an H100's 132 multiprocessors.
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

    /// Up to rows of 32 KB, beyond which a band leaves no room for a second block.
    fn transposing(&self) -> Option<Plan> {
        let (threads, most) = match self.spans {
            _ if self.is_within(LATENCY_BOUND_SPANS) => return None,
            ..=128 => (16, USUAL_CLUSTER),
            129..=1024 => (8, USUAL_CLUSTER),
            1025..=1536 => (16, USUAL_CLUSTER),
            1537..=2048 => (16, 16),
            _ => return None,
        };
        let cluster = self.spans.div_ceil(64).next_power_of_two().min(most);
        (self.legal)(Recipe::transposing(self.problem, threads, cluster))
    }

    /// Each cluster leaves a row of f32 to add up, so the fewer clusters the better, as long as
    /// they fill the GPU. Each recipe keeps about 48 KB in flight on a multiprocessor: with more,
    /// the blocks drift apart and device memory gets slower.
    fn summing(&self) -> Option<Plan> {
        if self.is_within(LATENCY_BOUND_SPANS) {
            return None;
        }
        if self.problem.period > 1
            && let Some(plan) = self.summing_ragged()
        {
            return Some(plan);
        }
        let has_few_turns = self.is_within(FEW_TURNS_SPANS);
        let least = match self.spans {
            ..128 => 1,
            spans if has_few_turns => (spans / 64).min(USUAL_CLUSTER),
            128..=1024 => 2,
            1792.. if self.fills(2 * 16) => 16,
            _ => USUAL_CLUSTER,
        };
        self.clusters_from(least).find_map(|cluster| {
            let recipe = Recipe::summing(self.problem, cluster);
            let threads = recipe.plan(self.problem).threads;
            let most = self.problem.block_limit;
            let has_idle_threads = 10 * self.spans < 9 * 2 * threads * cluster;
            let (block_threads, stages) = match (cluster, threads) {
                _ if has_few_turns => (128, 2),
                (16, _) => (256, 3),
                _ if has_idle_threads => (most, 3),
                (3.., _) => (most, 2),
                (_, 128 | 256) if self.problem.is_heavy => (256, 2),
                _ if self.problem.is_heavy => (most, 2),
                (_, ..=64) => (384, 3),
                (_, 128 | 256) => (256, 4),
                (_, 96 | 160 | 288 | 320) => (320, 3),
                _ => (most, 2),
            };
            // Smaller blocks make up for their size in number, unless they have more stages.
            let blocks = if stages == 2 || cluster == 16 {
                most / block_threads.max(threads)
            } else {
                1
            };
            self.with_fewer_stages(Recipe {
                block_threads,
                stages,
                blocks_per_multiprocessor: blocks.max(1),
                ..recipe
            })
        })
    }

    /// These are bound by the time of a turn, so the plan with the most rows in a turn wins.
    fn summing_ragged(&self) -> Option<Plan> {
        let with_blocks = |cluster, blocks_per_multiprocessor| {
            let recipe = Recipe::summing(self.problem, cluster);
            let block_threads = recipe.block_threads / blocks_per_multiprocessor;
            let plan = Recipe {
                block_threads,
                blocks_per_multiprocessor,
                stages: 2,
                ..recipe
            }
            .plan(self.problem);
            let placement = Placement::new(self.problem, plan, self.device).ok()?;
            Some((placement.layout.clusters * plan.teams, plan))
        };
        // The last of equals wins, so the smallest cluster comes last.
        let options = (1..=6)
            .rev()
            .flat_map(|cluster| [1, 2].map(|blocks| with_blocks(cluster, blocks)));
        Some(options.flatten().max_by_key(|(rows, _)| *rows)?.1)
    }

    /// One span for each thread.
    fn for_latency(&self) -> Option<Plan> {
        let Problem {
            task,
            schedule,
            shape,
            framing,
            ..
        } = *self.problem;
        let has_lean_entry =
            !self.problem.is_heavy && self.problem.kept_slots == 1 && self.problem.lanes() == 8;
        let is_usual = matches!(task, Task::Forward(_))
            && has_lean_entry
            && schedule == Schedule::Auto
            && framing == Framing::Aligned;
        let threads = if self.spans <= 512 && is_usual {
            256
        } else {
            512
        };
        let recipe = |schedule, cluster| Recipe::one_turn(schedule, 1, cluster);
        if is_usual && self.is_within(NEARLY_IDLE_SPANS) {
            // This schedule fetches the weight beside the row, and does not wait for it afterwards.
            let block_threads = WARP_SIZE * shape.rows.clamp(1, 4);
            let mut clusters = self.clusters_from((self.spans / WARP_SIZE).min(16));
            clusters.find_map(|cluster| {
                (self.legal)(Recipe {
                    block_threads,
                    ..recipe(Schedule::Persistent, cluster)
                })
            })
        } else if self.is_within(LATENCY_BOUND_SPANS) {
            let cluster = self
                .spans
                .div_ceil(threads)
                .next_power_of_two()
                .min(USUAL_CLUSTER);
            (self.legal)(recipe(self.schedule, cluster))
        } else {
            None
        }
    }

    /// Where that was asked for, or where a grid of one turn would not serve: with a margin it has
    /// too few blocks, and blocks that only find that they have nothing to do still take time.
    fn persistent(&self) -> Option<Plan> {
        let is_better = self.problem.sm_margin > 0
            || self.problem.task == Task::LossBackward { may_skip: true };
        if self.schedule != Schedule::Persistent && !is_better {
            return None;
        }
        let mut clusters = self.clusters_from(self.spans.div_ceil(2048));
        clusters.find_map(|cluster| self.with_fewer_stages(Recipe::persistent(4, cluster)))
    }

    /// More steps spread the cost of a thread's set-up and reduction, and fewer keep a warp's
    /// accesses together. The more a kernel computes for each byte, the more steps it wants.
    fn one_turn(&self) -> Option<Plan> {
        let Problem {
            task,
            is_heavy,
            framing,
            sm_margin,
            ..
        } = *self.problem;
        let is_loss = matches!(task, Task::Loss { .. } | Task::LossBackward { .. });
        let is_light = matches!(task, Task::Forward(_)) && !is_heavy;
        // The steps, and the spans that one block takes before a row is spread over a cluster.
        let (steps, block_spans) = match self.spans {
            12800.. if framing == Framing::Shifted && is_loss => (10, 4608),
            1024.. if framing == Framing::Shifted && is_loss => (10, 1600),
            16.. if framing == Framing::Shifted => (6, 3072),
            ..=8 => (2, 2048),
            ..=256 if is_light && self.fills(2) => (2, 2048),
            9..=512 => (4, 2048),
            ..=4096 if is_light => (4, 2048),
            513..=2048 => (8, 2048),
            16384.. if !is_loss => (8, 4096),
            _ => (8, 1024),
        };
        let most = if is_loss || self.spans > 4096 * USUAL_CLUSTER {
            16
        } else {
            USUAL_CLUSTER
        };
        let block_threads = if sm_margin > 0 {
            MAX_BLOCK_THREADS
        } else {
            128
        };
        let mut clusters = self.clusters_from(self.spans.div_ceil(block_spans).min(most));
        clusters.find_map(|cluster| {
            let recipe = Recipe::one_turn(self.schedule, steps, cluster);
            (self.legal)(Recipe {
                block_threads,
                ..recipe
            })
            .or_else(|| (self.legal)(recipe))
        })
    }

    /// Always legal.
    fn looping(&self) -> Plan {
        let recipe = |cluster| Recipe {
            stages: 0,
            ..Recipe::one_turn(self.schedule, 4, cluster)
        };
        (self.legal)(recipe(USUAL_CLUSTER)).unwrap_or_else(|| recipe(1).plan(self.problem))
    }

    /// Whether the whole problem has at most this many spans for each multiprocessor.
    fn is_within(&self, spans_each: u64) -> bool {
        let spans = u64::from(self.problem.shape.rows) * u64::from(self.spans);
        spans <= spans_each * u64::from(self.device.multiprocessors)
    }

    /// Whether a team with this many spans for each of its threads has few to spare.
    fn fills(&self, spans_each: u32) -> bool {
        8 * self.spans >= 7 * spans_each * team_threads(self.spans.div_ceil(spans_each))
    }

    /// The cluster sizes from `least` up, then the smaller ones for a device that lacks those.
    fn clusters_from(&self, least: u32) -> impl Iterator<Item = u32> {
        let larger = CLUSTERS.into_iter().filter(move |size| *size >= least);
        larger.chain(CLUSTERS.into_iter().rev().filter(move |size| *size < least))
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
