//! Runs many cases at once, with a stream for each thread.

use super::Tester;
use crate::{Device, Error, Result, catalog::library_modules, spec::Case};
use indicatif::ProgressBar;
use std::{
    cmp::Reverse,
    collections::BTreeSet,
    fmt,
    num::NonZero,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

/// In the names of the entries that use `wgmma`, or only serve those that do.
const ONLY_ON_HOPPER: [&str; 9] = [
    "_wgmma_",
    "_cast_fp8_",
    "_routes_log_probs_",
    "_routes_divergence_",
    "_routes_gather_",
    "_routes_combine_",
    "_routes_ungate_",
    "_routes_weigh_",
    "_routes_sum_",
];

/// How to run cases.
#[derive(Clone, Copy, Debug, Default)]
pub struct Runner {
    /// The number of threads. One for each core if absent.
    pub jobs: Option<NonZero<usize>>,
    /// See `Tester::with_tight_allocations`.
    pub tight_allocations: bool,
}

/// A case that went wrong.
#[derive(Debug)]
pub struct Failure {
    pub name: String,
    pub error: anyhow::Error,
    /// The case's operands, options and plan.
    pub details: String,
}

#[derive(Debug, Default)]
pub struct Report {
    /// Fewer than were given if the driver failed, as it then fails every later call.
    pub cases_run: usize,
    pub failures: Vec<Failure>,
    /// The library's entries that were launched, and those that were not.
    pub reached: BTreeSet<&'static str>,
    pub missed: Vec<&'static str>,
}

impl Runner {
    pub fn run(self, device: &Device, cases: &[Case]) -> Result<Report> {
        self.run_and_show(device, cases, &ProgressBar::hidden())
    }

    pub(super) fn run_and_show(
        self,
        device: &Device,
        cases: &[Case],
        progress: &ProgressBar,
    ) -> Result<Report> {
        // The largest go first, so that the threads end together. The rest are shuffled, so that
        // the threads do not all wait for the same kernel to compile.
        let mut queue: Vec<_> = cases.iter().collect();
        queue.sort_by_key(|case| (Reverse((case.rows * case.columns) >> 18), case.seed));
        let (next, halted) = (AtomicUsize::new(0), AtomicBool::new(false));

        let work = || {
            let mut report = Report::default();
            let mut tester = self.tester(device)?;
            while !halted.load(Relaxed)
                && let Some(case) = queue.get(next.fetch_add(1, Relaxed))
            {
                // A simulator runs one launch at a time, and its seed orders the threads.
                if device.is_simulator() {
                    let own = Device::simulator(device.info().architecture, case.seed);
                    tester = self.tester(&own)?;
                }
                progress.set_message(case.name.clone());
                if let Err(error) = tester.check(case) {
                    let by_driver = matches!(error.downcast_ref(), Some(Error::Driver { .. }));
                    halted.fetch_or(by_driver, Relaxed);
                    report.failures.push(Failure::new(device, case, error));
                }
                report.cases_run += 1;
                progress.inc(1);
                report.reached.extend(tester.device().loaded_kernels());
            }
            Ok::<_, Error>(report)
        };

        let jobs = self.jobs.or(thread::available_parallelism().ok());
        let mut whole = Report::default();
        for part in in_parallel(jobs.map_or(1, NonZero::get), work) {
            let part = part?;
            whole.cases_run += part.cases_run;
            whole.failures.extend(part.failures);
            whole.reached.extend(part.reached);
        }
        whole
            .failures
            .sort_by(|one, other| one.name.cmp(&other.name));
        let can_run = |name: &&str| {
            device.info().has_wgmma() || !ONLY_ON_HOPPER.iter().any(|part| name.contains(part))
        };
        let entries: BTreeSet<_> = library_modules()
            .map(|module| module.name)
            .filter(can_run)
            .collect();
        whole.missed = entries.difference(&whole.reached).copied().collect();
        Ok(whole)
    }

    fn tester(self, device: &Device) -> Result<Tester> {
        let tester = Tester::new(device)?;
        Ok(match self.tight_allocations {
            true => tester.with_tight_allocations(),
            false => tester,
        })
    }
}

/// What `work` gives on each of `threads` threads.
pub(super) fn in_parallel<T: Send>(
    threads: usize,
    work: impl Fn() -> T + Sync,
) -> impl Iterator<Item = T> {
    let joined: Vec<_> = thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(&work)).collect();
        running.into_iter().map(|thread| thread.join()).collect()
    });
    joined
        .into_iter()
        .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

impl Failure {
    fn new(device: &Device, case: &Case, error: anyhow::Error) -> Self {
        let planned = case.planned(device);
        let plan = planned.and_then(|case| case.unplaced().plan(device));
        let plan = plan.map_or("none".into(), |plan| plan.to_string());
        Self {
            name: case.name.clone(),
            error,
            details: format!("plan: {plan}\n{case}"),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "FAILED {}: {:#}", self.name, self.error)
    }
}
