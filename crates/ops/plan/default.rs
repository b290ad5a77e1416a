//! The plan that an operation gets unless it brings its own.
//!
//! `latency` plans small problems, and `summing` most kernels that sum down the columns. Any other gets the first legal recipe
//! of a list. The thresholds are the winners of sweeps on an H100 and an H200;
//! `rowfuse bench --autotune -v` repeats one.

use super::{
    Keeps, MAX_BLOCK_THREADS, Placement, Plan, Problem, SideWork, Work, latency, memory,
    recipe::{CLUSTERS, Recipe, USUAL_CLUSTER, team_threads},
    streaming, summing,
};
use crate::Schedule;
use rowfuse_rows::{Framing, MAX_BATCH};
use rowfuse_runtime::DeviceInfo;

/// For each multiprocessor: a problem of about 5 to 10 microseconds, and one of up to 25.
const BRIEF_SPANS: [u64; 2] = [3500, 8192];
const SHORT_SPANS: u64 = 20_000;

pub fn default_plan(problem: &Problem, device: &DeviceInfo) -> Plan {
    let problem = &if problem.batch_invariant {
        whatever_the_batch(problem)
    } else {
        *problem
    };
    let legal =
        |recipe: Recipe| Some(Placement::exactly(problem, recipe.plan(problem), device)?.plan);
    let schedule = match problem.schedule {
        Schedule::Auto => Schedule::Tiled,
        schedule => schedule,
    };
    let planner = Planner {
        problem,
        device,
        schedule,
        spans: problem.roomy_spans(schedule),
        legal,
    };
    let on_chip = planner
        .fused()
        .or_else(|| planner.paired())
        .or_else(|| latency::plan(problem, device, schedule))
        .or_else(|| planner.persistent())
        .or_else(|| planner.streaming())
        .or_else(|| planner.brief())
        .or_else(|| planner.long_threads())
        .or_else(|| planner.fewest_instructions())
        .or_else(|| planner.one_turn());
    let plan = on_chip.unwrap_or_else(|| planner.looping());
    let plan = latency::evenly(problem, plan, device).unwrap_or(plan);
    // Blocks that only find that they have nothing to do still take time.
    let with_few_blocks = Plan {
        schedule: Schedule::Persistent,
        ..plan
    };
    match problem.profile.is_often_idle && Placement::new(problem, with_few_blocks, device).is_ok()
    {
        true => with_few_blocks,
        false => plan,
    }
}

/// The problem with nothing left in it that depends on the number of rows, or on where they lie.
fn whatever_the_batch(problem: &Problem) -> Problem {
    let mut problem = Problem {
        framing: Framing::Fixed,
        period: 1,
        in_step: false,
        ..*problem
    };
    (problem.shape.rows, problem.sections) = (1 << 20, 1);
    if let SideWork::ColumnSums { count, .. } = &mut problem.profile.side_work {
        *count = 1;
    }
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
        match self.problem.profile.side_work {
            SideWork::Transpose { is_fusable: true } => self.transposing(),
            SideWork::ColumnSums { .. } => self.summing(),
            _ => None,
        }
    }

    /// Up to rows of 32 KB, beyond which a band leaves no room for a second block.
    fn transposing(&self) -> Option<Plan> {
        let (threads, most) = match self.spans {
            _ if latency::is_bound(self.problem, self.device) => return None,
            ..=128 => (16, USUAL_CLUSTER),
            // A multiple of four spans a thread suits the fastest entry, and eight make up for its set-up.
            // Fast memory wants more on its way.
            129..=1024 => {
                let is_hungry = memory::is_hungry(self.device) && self.spans >= 512;
                let steps = self
                    .spans
                    .div_ceil(8 * USUAL_CLUSTER)
                    .next_multiple_of(4)
                    .max(if is_hungry { 16 } else { 8 });
                let cluster = self.spans.div_ceil(8 * steps);
                let recipe = Recipe::transposing(self.problem, 8, cluster);
                return (self.legal)(recipe);
            }
            1025..=1536 => (16, USUAL_CLUSTER),
            1537..=2048 => (16, 16),
            _ => return None,
        };
        let cluster = self.spans.div_ceil(64).next_power_of_two().min(most);
        (self.legal)(Recipe::transposing(self.problem, threads, cluster))
    }

    /// A small problem reads its rows twice instead, and needs no workspace.
    fn summing(&self) -> Option<Plan> {
        if latency::is_bound(self.problem, self.device) && !self.problem.profile.pairs_spans {
            return None;
        }
        let plans = summing::rated_plans(self.problem, self.device);
        plans
            .min_by(|(one, _), (other, _)| one.total_cmp(other))
            .map(|(_, plan)| plan)
    }

    /// Two spans a thread are few bytes in flight, so a long problem that sums them fetches its rows ahead.
    fn paired(&self) -> Option<Plan> {
        let problem = self.problem;
        let is_brief = latency::is_within(problem, self.device, BRIEF_SPANS[0]);
        let mut clusters = self.clusters_from(self.spans.div_ceil(2 * MAX_BLOCK_THREADS));
        let cluster = clusters.next().filter(|_| problem.profile.pairs_spans)?;
        match (is_brief || problem.profile.work == Work::Elementwise) && problem.sm_margin == 0 {
            true => (self.legal)(Recipe::one_turn(self.schedule, 2, cluster)),
            false => self.with_fewer_stages(Recipe::persistent(2, cluster)),
        }
    }

    fn streaming(&self) -> Option<Plan> {
        let suits = self.problem.profile.is_single_pass && self.schedule == Schedule::Tiled;
        streaming::plan(self.problem, self.device).filter(|_| suits)
    }

    /// Where that was asked for, or where a margin leaves a grid of one turn too few blocks.
    fn persistent(&self) -> Option<Plan> {
        if self.schedule != Schedule::Persistent && self.problem.sm_margin == 0 {
            return None;
        }
        let mut clusters = self.clusters_from(self.spans.div_ceil(2048));
        clusters.find_map(|cluster| self.with_fewer_stages(Recipe::persistent(4, cluster)))
    }

    /// A grid that fetches ahead has most of a brief problem on its way at once.
    fn brief(&self) -> Option<Plan> {
        let problem = self.problem;
        let suits = problem.is_plain()
            && (problem.framing, problem.schedule) == (Framing::Aligned, Schedule::Auto)
            && self.spans <= 256
            && BRIEF_SPANS.map(|spans| latency::is_within(problem, self.device, spans))
                == [false, true];
        let recipe = Recipe {
            block_threads: 256,
            blocks_per_multiprocessor: 2,
            ..Recipe::persistent(4, 1)
        };
        suits.then_some(recipe).and_then(&self.legal)
    }

    /// Exponentials are nearly bound by instructions, so their threads take many spans and leave few
    /// spare. A short problem gains more from many blocks.
    fn long_threads(&self) -> Option<Plan> {
        let problem = self.problem;
        if problem.profile.work != Work::Exponential
            || problem.framing != Framing::Aligned
            || self.spans < 64
        {
            return None;
        }
        let is_short = latency::is_within(problem, self.device, SHORT_SPANS);
        let steps: &[u32] = match (is_short, memory::is_hungry(self.device)) {
            (true, _) => &[8, 4],
            (_, false) => &[16, 12, 8],
            (_, true) => &[16, 12, 8, 20],
        };
        let recipes = CLUSTERS
            .iter()
            .flat_map(|&cluster| steps.iter().map(move |&steps| (steps, cluster)));
        let rated = recipes.filter_map(|(steps, cluster)| {
            let plan = (self.legal)(Recipe::one_turn(self.schedule, steps, cluster))?;
            let threads = plan.threads * cluster;
            let spans = threads
                * self
                    .spans
                    .div_ceil(threads)
                    .next_multiple_of(MAX_BATCH as u32);
            // A thread's set-up costs about two spans. Large blocks and long threads overlap less, and
            // large clusters leave multiprocessors idle.
            let percent = 100
                + plan.threads.saturating_sub(128) / 32
                + 4 * u32::from(steps > 16)
                + u32::from(cluster > USUAL_CLUSTER)
                    * if memory::is_hungry(self.device) { 5 } else { 3 };
            let is_thin = cluster > 1 && plan.threads < 128;
            let is_thick = is_short && plan.threads > 256;
            (!is_thin && !is_thick)
                .then_some((u64::from(spans + 2 * threads) * u64::from(percent), plan))
        });
        rated.min_by_key(|(cost, _)| *cost).map(|(_, plan)| plan)
    }

    /// On fast memory, instructions bound heavy work on a row of 16-bit values. So its team should
    /// leave few spans spare, and suit an entry that takes many at a time.
    fn fewest_instructions(&self) -> Option<Plan> {
        let (problem, profile) = (self.problem, self.problem.profile);
        // One that looks ahead does better with four spans, unless its team would be small or idle.
        let prefers_four = profile.looks_ahead
            && match problem.kept_slots {
                0 => self.fills(4, 6),
                _ => self.fills(4, 7) && self.spans > 64,
            };
        let suits = (profile.work, problem.framing, self.schedule)
            == (Work::Heavy, Framing::Aligned, Schedule::Tiled)
            && (problem.staged_slots, problem.lanes()) == (1, 8)
            && (17..=1024).contains(&self.spans)
            && profile.batches.contains(&true)
            && !(prefers_four && (64..=512).contains(&self.spans))
            && !latency::is_within(problem, self.device, BRIEF_SPANS[1])
            && memory::is_hungry(self.device);
        let recipes = [12, 10, 8, 6, 4].map(|steps| Recipe::one_turn(self.schedule, steps, 1));
        let rated = recipes.into_iter().filter(|_| suits).filter_map(|recipe| {
            let Placement { plan, tiling, .. } =
                Placement::exactly(problem, recipe.plan(problem), self.device)?;
            let for_batch = [55, 16, 8, 0][profile.batch(tiling.steps) as usize - 1];
            let percent = 100 + for_batch + 5 * tiling.steps.saturating_sub(8);
            (plan.threads >= 4).then_some((plan.threads * (tiling.steps + 2) * percent, plan))
        });
        rated.min_by_key(|(cost, _)| *cost).map(|(_, plan)| plan)
    }

    /// More steps spread the cost of a thread's set-up and reduction, and fewer keep a warp's
    /// accesses together. The more a kernel computes for each byte, the more steps it wants.
    fn one_turn(&self) -> Option<Plan> {
        let Problem {
            profile,
            framing,
            sm_margin,
            kept_slots,
            staged_slots,
            ..
        } = *self.problem;
        let is_exponential = profile.work == Work::Exponential;
        let is_plain = self.problem.is_plain();
        let eighths = if is_plain { 6 } else { 7 };
        let is_light = profile.work == Work::Light;
        let is_hungry = memory::is_hungry(self.device);
        let is_short = latency::is_within(self.problem, self.device, SHORT_SPANS);
        // With less of such a row in a block, more blocks overlap their loads and their arithmetic.
        let is_spread = (profile.work, profile.keeps_spans) == (Work::Heavy, Keeps::Never)
            && staged_slots > 1
            && self.spans >= 12288;
        // The steps, and the spans that one block takes before a row is spread over a cluster.
        let (steps, block_spans) = match self.spans {
            ..=8192 if profile.work == Work::Elementwise && framing != Framing::Shifted => {
                (2, 1024)
            }
            33..=512
                if !is_light
                    && profile.batches == [true, false, false]
                    && !self.fills(4, 6)
                    && self.fills(6, 6) =>
            {
                (6, 2048)
            }
            12800.. if framing == Framing::Shifted && is_exponential => (10, 4608),
            1024.. if framing == Framing::Shifted && is_exponential => (10, 1600),
            16..1024 if framing == Framing::Shifted && self.fills(4, eighths) => (4, 3072),
            16.. if framing == Framing::Shifted => (6, 3072),
            ..=8 => (2, 2048),
            13..16 if is_light => (2, 2048),
            ..=32 if is_light && self.fills(2, 7) && (!is_hungry || staged_slots > 1) => (2, 2048),
            64..=256 if is_hungry && is_plain && is_short && self.fills(2, 7) => (2, 2048),
            257..1024 if is_hungry && is_light && staged_slots > 2 => (2, 2048),
            9..=512 => (4, 2048),
            1024..=1536 if is_hungry && is_plain && kept_slots > 1 => (8, 2048),
            ..=1536 if is_light => (4, 2048),
            ..=8192 if is_plain && kept_slots <= 1 => (4, 1024),
            2049..=4096 if is_light => (8, 2048),
            513..1024 if is_hungry && !is_light && staged_slots > 1 => (4, 2048),
            513..=2048 if !is_light => (8, 2048),
            ..=20480 if is_spread => (10, 1024),
            _ if is_spread => (8, 1024),
            16384.. if is_hungry && is_plain => (10, 4096),
            16384.. if !is_exponential => (8, self.spans.div_ceil(USUAL_CLUSTER).min(4096)),
            _ => (8, 1024),
        };
        let most = if is_exponential || is_spread || self.spans > 4096 * USUAL_CLUSTER {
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
            let wanted = Recipe {
                block_threads,
                ..recipe
            };
            [wanted, recipe].into_iter().find_map(&self.legal)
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

    /// Whether a team with this many spans for each of its threads uses so many `eighths` of them.
    fn fills(&self, spans_each: u32, eighths: u32) -> bool {
        8 * self.spans >= eighths * spans_each * team_threads(self.spans.div_ceil(spans_each))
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
