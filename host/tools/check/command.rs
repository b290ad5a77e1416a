//! The command's flags and its report.

use super::{
    Case, DeviceChoice, Report, Runner, Size,
    proofs::{Outcome, PROOFS, Proof},
    random_case, table,
};
use crate::{
    Architecture, Device,
    tools::console::{Console, progress_bar},
};
use anyhow::{Result, ensure};
use std::{num::NonZero, process::ExitCode, time::Instant};

/// Later failures get one line each.
const FAILURES_IN_DETAIL: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases and proofs whose names contain one of these
    filters: Vec<String>,
    /// Where to run: auto, sim, cuda, or cuda:N for one GPU of several
    #[arg(long, default_value_t)]
    device: DeviceChoice,
    /// The build of the kernels: sm_80 or sm_90 [default: the newest that the device runs]
    #[arg(long)]
    arch: Option<Architecture>,
    /// How much of the table to run [default: large on a GPU, medium on the simulator]
    #[arg(long, value_enum)]
    size: Option<Size>,
    /// Also run this many random cases, named random/SEED
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u64).range(..=1_000_000))]
    random: u64,
    /// The seed of the first random case; the others count up from it
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Also run the proofs that need a GPU, named proof/NAME
    #[arg(long)]
    proofs: bool,
    /// The number of threads, each with its own stream [default: one for each core]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
    /// Print the names, and run nothing
    #[arg(long)]
    list: bool,
}

/// Exits with 1 if a case or a proof fails, or if the whole table leaves an entry untested.
pub fn run(args: &Args) -> Result<ExitCode> {
    let device = args.device.open(args.arch)?;
    ensure!(
        !(args.proofs && device.is_simulator()),
        "--proofs needs a GPU, and the device is the simulator"
    );
    let (cases, proofs) = args.select(&device)?;
    if args.list {
        let names = cases.iter().map(|case| case.name.as_str());
        let names: Vec<_> = names.chain(proofs.iter().map(|proof| proof.name)).collect();
        print(&names.join("\n"))?;
        return Ok(ExitCode::SUCCESS);
    }

    print(&format!("{device:?}"))?;
    let mut passed = cases.is_empty() || run_cases(args, &device, &cases)?;
    for proof in proofs {
        passed &= run_proof(proof, &device, args.device.ordinal())?;
    }
    Ok(ExitCode::from(u8::from(!passed)))
}

impl Args {
    fn size(&self, device: &Device) -> Size {
        let usual = if device.is_simulator() {
            Size::Medium
        } else {
            Size::Large
        };
        self.size.unwrap_or(usual)
    }

    fn select(&self, device: &Device) -> Result<(Vec<Case>, Vec<&'static Proof>)> {
        let is_wanted = |name: &str| {
            self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
        };
        let mut cases = table(device, self.size(device))?;
        cases.extend((0..self.random).map(|index| random_case(self.seed.wrapping_add(index))));
        cases.retain(|case| is_wanted(&case.name));
        let proofs = PROOFS
            .iter()
            .filter(|proof| self.proofs && is_wanted(proof.name));
        let proofs: Vec<_> = proofs.collect();
        ensure!(
            !cases.is_empty() || !proofs.is_empty(),
            "no name contains {:?}: see --list, and --size, --random and --proofs for more",
            self.filters.join(" or ")
        );
        Ok((cases, proofs))
    }
}

fn run_cases(args: &Args, device: &Device, cases: &[Case]) -> Result<bool> {
    let start = Instant::now();
    let runner = Runner {
        jobs: args.jobs,
        tight_allocations: args.size == Some(Size::Small),
    };
    let report = runner.run_and_show(device, cases, &progress_bar(cases.len())?)?;
    for (index, failure) in report.failures.iter().enumerate() {
        print(&format!("{failure}"))?;
        if index < FAILURES_IN_DETAIL {
            print(&format!("    {}", failure.details.replace('\n', "\n    ")))?;
            print(&format!(
                "    to repeat: {}",
                command_for(&failure.name, device, args.device.ordinal())
            ))?;
        }
    }
    let (failed, seconds) = (report.failures.len(), start.elapsed().as_secs_f64());
    print(&format!(
        "cases: {} passed, {failed} failed, in {seconds:.1} s",
        report.cases_run - failed
    ))?;
    if report.cases_run < cases.len() {
        let left = cases.len() - report.cases_run;
        print(&format!(
            "{left} did not run after the driver's error; --jobs 1 finds the case at fault"
        ))?;
    }
    Ok(report_coverage(&report, args.filters.is_empty())? && failed == 0)
}

fn command_for(name: &str, device: &Device, ordinal: u32) -> String {
    let choice = if device.is_simulator() {
        DeviceChoice::Sim
    } else {
        DeviceChoice::Cuda(ordinal)
    };
    let source = match name
        .strip_prefix("random/")
        .and_then(|rest| rest.split_once('/'))
    {
        Some((seed, _)) => format!("--random 1 --seed {seed}"),
        None => "--size large".into(),
    };
    let architecture = device.info().architecture;
    format!("rowfuse check --device {choice} --arch {architecture} {source} {name}")
}

fn report_coverage(report: &Report, must_be_whole: bool) -> Result<bool> {
    let (reached, missed) = (report.reached.len(), report.missed.len());
    print(&format!(
        "entries: {reached} of {} reached",
        reached + missed
    ))?;
    let falls_short = must_be_whole && missed > 0;
    if falls_short {
        print(&format!("FAILED to reach: {}", report.missed.join(", ")))?;
    }
    Ok(!falls_short)
}

fn run_proof(proof: &Proof, device: &Device, ordinal: u32) -> Result<bool> {
    let start = Instant::now();
    let outcome = proof.run(device, ordinal);
    let (name, seconds) = (proof.name, start.elapsed().as_secs_f64());
    match &outcome {
        Outcome::Passed(what) => print(&format!("ok {name} ({seconds:.1} s): {what}"))?,
        Outcome::Skipped(why) => print(&format!("SKIPPED {name}: {why}"))?,
        Outcome::Failed(error) => print(&format!("FAILED {name}: {error:#}"))?,
    }
    Ok(!matches!(outcome, Outcome::Failed(_)))
}

/// The exit status stays right even if nobody reads the report to its end.
fn print(line: &str) -> Result<()> {
    Console::default().print(line)
}
