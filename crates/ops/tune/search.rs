//! The search: a quick round over every candidate, then a careful one among the best.

use super::{Trial, Tuning, scratch::Scratch, warn};
use crate::{AnyOperation, Plan};
use rowfuse_runtime::{
    Device, Error, Result, Stream,
    timing::{self, ColdTimer, Effort, Timing},
};
use std::time::{Duration, Instant};

/// How much a search may do.
struct Budget {
    candidates: usize,
    /// Those that join the default plan in the second round.
    finalists: usize,
    /// The finalists take turns this often, so that a drifting clock favours none.
    turns: usize,
    rotation_bytes: usize,
}

const ON_A_GPU: Budget = Budget {
    candidates: usize::MAX,
    finalists: 8,
    turns: 3,
    rotation_bytes: timing::ROTATION_BYTES,
};

/// The simulator is slow and its times say nothing of a GPU, so it only goes through the motions.
const ON_THE_SIMULATOR: Budget = Budget {
    candidates: 4,
    finalists: 1,
    turns: 1,
    rotation_bytes: 0,
};

/// Several times L2, in a graph that is short enough to build quickly.
const QUICK_ROTATION_BYTES: usize = 300_000_000;
const QUICK_SETS: usize = 48;
/// A call of this size evicts its own inputs and hides the delay of a launch, so it needs no graph.
const LONG_CALL_BYTES: usize = 1_000_000_000;
/// The fewest replays that the timer makes.
const BRIEFLY: Effort = Effort {
    warmup: Duration::ZERO,
    measure: Duration::ZERO,
};
/// Brings the clocks of an idle GPU up before anything is compared.
const WAKING: Effort = Effort {
    warmup: Duration::from_millis(30),
    measure: Duration::ZERO,
};
/// A gain under this share is noise, however steady the readings are.
const LEAST_NOISE: f64 = 0.003;

/// `operation` has no plan in its options.
pub fn run(operation: &dyn AnyOperation, device: &Device) -> Result<Tuning> {
    let on_gpu = !device.is_simulator();
    let budget = if on_gpu { ON_A_GPU } else { ON_THE_SIMULATOR };
    let default = operation.plan(device)?;
    let mut rivals = operation.candidates(device)?;
    rivals.retain(|&plan| plan != default);
    let step = rivals.len().div_ceil(budget.candidates).max(1);
    let rivals: Vec<_> = rivals.into_iter().step_by(step).collect();

    let mut workspace_bytes = operation.workspace_bytes(device)?;
    for &plan in &rivals {
        let needed = operation.with_plan(Some(plan)).workspace_bytes(device)?;
        workspace_bytes = workspace_bytes.max(needed);
    }
    // The caller's stream may be the default one, which cannot be captured.
    let stream = Stream::new(device)?;
    let mut track = Track {
        timer: on_gpu.then(|| ColdTimer::new(device)).transpose()?,
        scratch: Scratch::new(operation, &stream, workspace_bytes, budget.rotation_bytes)?,
        stream,
    };

    track.time(default, 1, WAKING)?;
    let mut first = track.first_round(&rivals)?;
    let others = first.split_off(budget.finalists.min(first.len()));
    let mut finalists = vec![default];
    finalists.extend(first.iter().map(|(plan, _)| plan));
    let second = track.second_round(&finalists, budget.turns)?;

    let trials = |results: &[(Plan, Timing)], finalist| {
        let trial = |&(plan, timing): &(Plan, Timing)| Trial {
            plan,
            time: Duration::from_secs_f64(timing.seconds),
            finalist,
        };
        results.iter().map(trial).collect::<Vec<_>>()
    };
    Ok(Tuning {
        best: winner(&second, default),
        default,
        trials: [trials(&second, true), trials(&others, false)].concat(),
    })
}

/// Where the plans race. The simulator has no timer.
struct Track {
    timer: Option<ColdTimer>,
    scratch: Scratch,
    stream: Stream,
}

impl Track {
    fn first_round(&mut self, plans: &[Plan]) -> Result<Vec<(Plan, Timing)>> {
        let mut results = Vec::new();
        for &plan in plans {
            match self.time_quickly(plan) {
                // A launch that is refused leaves the device usable. After a fault this wait fails.
                Err(error @ Error::Driver { .. }) => {
                    warn(&format!("leaving out the plan {plan}: {error}"));
                    self.stream.synchronize()?;
                }
                timing => results.push((plan, timing?)),
            }
        }
        Ok(fastest_first(results))
    }

    fn second_round(&mut self, plans: &[Plan], turns: usize) -> Result<Vec<(Plan, Timing)>> {
        let mut timings = vec![Vec::new(); plans.len()];
        for _ in 0..turns {
            for (&plan, timings) in plans.iter().zip(&mut timings) {
                timings.push(self.time(plan, self.scratch.sets(), BRIEFLY)?);
            }
        }
        let timings = timings.iter().map(|turns| over_turns(turns));
        Ok(fastest_first(plans.iter().copied().zip(timings).collect()))
    }

    fn time_quickly(&mut self, plan: Plan) -> Result<Timing> {
        let call_bytes = self.scratch.call_bytes();
        if self.timer.is_some() && call_bytes >= LONG_CALL_BYTES {
            let call = || self.scratch.launch(&self.stream, 0, plan);
            return timing::sustained_calls(&self.stream, 1, 2, call);
        }
        let sets = timing::rotation(call_bytes, QUICK_ROTATION_BYTES).min(QUICK_SETS);
        self.time(plan, sets.min(self.scratch.sets()), BRIEFLY)
    }

    fn time(&mut self, plan: Plan, sets: usize, effort: Effort) -> Result<Timing> {
        let call = |set| self.scratch.launch(&self.stream, set, plan);
        let Some(timer) = &mut self.timer else {
            let start = Instant::now();
            call(0)?;
            return Ok(Timing::of_readings(vec![start.elapsed().as_secs_f64()]));
        };
        // SAFETY: the calls touch only the scratch, which `self` keeps.
        unsafe { timer.time(&self.stream, effort, sets, call) }
    }
}

fn fastest_first(mut results: Vec<(Plan, Timing)>) -> Vec<(Plan, Timing)> {
    results.sort_by(|(_, a), (_, b)| a.seconds.total_cmp(&b.seconds));
    results
}

/// The median turn, with the larger of the spread between turns and the usual spread within one.
fn over_turns(turns: &[Timing]) -> Timing {
    let between = Timing::of_readings(turns.iter().map(|turn| turn.seconds).collect());
    let within = turns.iter().map(|turn| turn.spread.unwrap_or(0.0));
    let within = Timing::of_readings(within.collect()).seconds;
    Timing {
        spread: Some(between.spread.unwrap_or(0.0).max(within)),
        ..between
    }
}

/// The first of `ranked` that beats the default by more than the noise of either, or the default.
fn winner<P: Copy + PartialEq>(ranked: &[(P, Timing)], default: P) -> P {
    let Some((_, bar)) = ranked.iter().find(|(plan, _)| *plan == default) else {
        return default;
    };
    let clearly_faster = |(_, rival): &&(P, Timing)| {
        let spreads = [rival.spread, bar.spread].into_iter().flatten();
        rival.seconds * (1.0 + spreads.fold(LEAST_NOISE, f64::max)) < bar.seconds
    };
    let found = ranked.iter().find(clearly_faster);
    found.map_or(default, |(plan, _)| *plan)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timing(seconds: f64, spread: f64) -> Timing {
        let spread = Some(spread);
        Timing { seconds, spread }
    }

    #[test]
    fn the_default_stays_unless_it_is_beaten_by_more_than_the_noise() {
        let race = |rival, noise| {
            winner(
                &[("rival", rival), ("default", timing(100.0, noise))],
                "default",
            )
        };
        assert_eq!(race(timing(98.0, 0.01), 0.01), "rival");
        assert_eq!(race(timing(98.0, 0.03), 0.01), "default");
        assert_eq!(race(timing(98.0, 0.01), 0.03), "default");
        assert_eq!(race(timing(99.9, 0.0), 0.0), "default");
        assert_eq!(race(timing(f64::NAN, 0.0), 0.0), "default");
    }

    #[test]
    fn a_steady_second_wins_over_an_erratic_first() {
        let ranked = [
            (1, timing(90.0, 0.2)),
            (2, timing(95.0, 0.01)),
            (0, timing(100.0, 0.01)),
        ];
        assert_eq!(winner(&ranked, 0), 2);
    }

    #[test]
    fn drift_between_turns_counts_as_noise() {
        let turns = [timing(12.0, 0.01), timing(8.0, 0.01), timing(10.0, 0.9)];
        assert_eq!(over_turns(&turns), timing(10.0, 0.2));
    }
}
