//! The table of cases, on the simulator and on a GPU.

use rowfuse::{
    Architecture::{self, *},
    DType, Device, Error,
    check::{
        Case, PlanChoice, Runner, Size, is_built_for, kind,
        proofs::{Outcome, PROOFS},
        random_case, table,
    },
};
use std::{collections::BTreeSet, io::Write};

/// Writes past the harness's capture, so that a passing run shows it too.
fn announce(message: &str) {
    let line = format!("\n{message}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

fn assert_right_and_complete(device: &Device, cases: &[Case]) {
    let report = Runner::default().run(device, cases).unwrap();
    let first = report.failures.iter().take(10);
    let first: Vec<_> = first.map(|it| format!("{it}\n{}", it.details)).collect();
    let count = report.failures.len();
    assert_eq!(count, 0, "on {device:?}:\n{}", first.join("\n\n"));
    assert_eq!(report.cases_run, cases.len());
    assert_eq!(report.missed, [""; 0], "entries that no case reaches");
    assert!(!report.reached.is_empty());
}

fn run_on_simulator(architecture: Architecture, size: Size) {
    let device = Device::simulator(architecture, 0);
    assert_right_and_complete(&device, &table(&device, size).unwrap());
}

#[test]
#[ignore = "it takes minutes, and the small table reaches every entry"]
fn sm_90_passes_on_the_simulator() {
    run_on_simulator(Sm90, Size::Medium);
}

#[test]
#[ignore = "it takes minutes, and the small table reaches every entry"]
fn sm_80_passes_on_the_simulator() {
    run_on_simulator(Sm80, Size::Medium);
}

/// The small table of the row kernels. Of the medium one, every product and a sample of the rest.
#[test]
fn a_share_of_sm_90s_cases_reaches_every_entry() {
    let device = Device::simulator(Sm90, 0);
    let mut cases = table(&device, Size::Small).unwrap();
    let groups = ["product/", "gated/", "head/", "experts/", "fp8/"];
    let is_product = |case: &Case| groups.iter().any(|it| case.name.starts_with(it));
    cases.retain(|case| !is_product(case));
    let medium = (0..).zip(table(&device, Size::Medium).unwrap());
    cases.extend(
        medium
            .filter(|(at, case)| at % 11 == 0 || is_product(case))
            .map(|(_, case)| case),
    );
    assert_right_and_complete(&device, &cases);
}

/// The general entry gives the same results, and can take twice as long.
#[test]
fn a_common_ragged_forward_has_an_entry_of_its_own() {
    let device = Device::simulator(Sm90, 0);
    let usual = Case::usual(kind("rms-fwd"), DType::Bf16, 2, 491);
    let residual = usual.clone().with(&["residual", "sum"]);
    for case in [
        usual.clone(),
        residual,
        usual
            .typed("y", DType::E4M3)
            .with(&["scale", "scale_inv", "amax"]),
    ] {
        for steps in [1, 2, 4] {
            let case = case.clone().set(|it| it.plan = PlanChoice::Steps(steps));
            let reached = Runner::default().run(&device, &[case]).unwrap().reached;
            let is_ragged = |entry: &&str| entry.starts_with("rms_tiled_ragged");
            assert!(reached.iter().any(is_ragged), "{steps} steps: {reached:?}");
        }
    }
}

#[test]
fn the_small_table_reaches_every_entry_of_sm_80() {
    run_on_simulator(Sm80, Size::Small);
}

#[test]
fn a_name_picks_one_case() {
    let cases = table(&Device::simulator(Sm90, 0), Size::Large).unwrap();
    let mut names = BTreeSet::new();
    for case in &cases {
        assert!(names.insert(&case.name), "{} is there twice", case.name);
    }
}

#[test]
fn a_gpu_passes_if_there_is_one() {
    for architecture in [Sm90, Sm80] {
        let device = match Device::cuda_with(0, architecture) {
            Err(Error::NoDevice { reason }) => {
                announce(&format!(
                    "The GPU tests for {architecture} DID NOT RUN: {reason}."
                ));
                continue;
            }
            _ if !is_built_for(architecture) => {
                announce(&format!(
                    "The GPU tests for {architecture} DID NOT RUN: they need ROWFUSE_PTX=all."
                ));
                continue;
            }
            opened => opened.unwrap(),
        };
        let mut cases = table(&device, Size::Large).unwrap();
        cases.extend((0..1000).map(random_case));
        assert_right_and_complete(&device, &cases);
        for proof in PROOFS {
            match proof.run(&device, 0) {
                Outcome::Passed(_) => {}
                Outcome::Skipped(why) => announce(&format!("{} DID NOT RUN: {why}.", proof.name)),
                Outcome::Failed(error) => panic!("{} on {device:?}: {error:#}", proof.name),
            }
        }
        announce(&format!("The GPU tests ran on {device:?}."));
    }
}
