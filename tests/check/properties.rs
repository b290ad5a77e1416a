//! What holds for any shape, layout and options, on the simulator.

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use rowfuse::{
    Architecture, DType, Device, Schedule,
    check::{Case, FLOATS, Tester, kind, kinds, random_case_within},
    raw::{CrossEntropy, NormForward},
};

/// The same cases on every run, with no file of past failures.
pub fn fixed(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn simulators() -> impl Strategy<Value = Device> {
    let architectures = select(&[Architecture::Sm80, Architecture::Sm90][..]);
    (architectures, any::<u64>())
        .prop_map(|(architecture, seed)| Device::simulator(architecture, seed))
}

fn schedules() -> impl Strategy<Value = Schedule> {
    select(
        &[
            Schedule::Auto,
            Schedule::Tiled,
            Schedule::Gather,
            Schedule::Persistent,
        ][..],
    )
}

fn check(device: &Device, case: &Case) -> Result<(), TestCaseError> {
    let checked = Tester::new(device)?.check(case);
    checked.map_err(|error| TestCaseError::fail(format!("{error:#}\n{case}")))
}

proptest! {
    #![proptest_config(fixed(400))]

    #[test]
    fn any_call_matches_the_reference(device in simulators(), seed: u64, elements in 1..8192_usize) {
        check(&device, &random_case_within(seed, elements))?;
    }
}

proptest! {
    #![proptest_config(fixed(60))]

    #[test]
    fn a_batch_invariant_row_has_the_same_bits_in_any_batch(
        device in simulators(),
        (kind, dtype, schedule) in (select(kinds()), select(&FLOATS[..]), schedules()),
        (before, rows, after) in (0..20_usize, 1..4_usize, 0..20_usize),
        columns in 1..700_usize,
    ) {
        let usual = Case::usual(kind, dtype, before + rows + after, columns);
        let mut case = kind.row_by_row(usual).scheduled(schedule);
        case.options.batch_invariant = true;
        case.excerpts.push(before..before + rows);
        check(&device, &case)?;
    }

    #[test]
    fn rms_norm_turns_equal_magnitudes_into_their_signs(
        device in simulators(),
        (dtype, schedule) in (select(&[DType::F16, DType::Bf16][..]), schedules()),
        magnitude in prop_oneof![1e-4..1.0_f64, 1.0..6e4_f64],
        columns in 1..3000_usize,
    ) {
        let case = Case::new(kind("rms-fwd"), dtype, 2, columns)
            .scheduled(schedule)
            .setting(|it: &mut NormForward| it.eps = 0.0)
            .holding("x", [magnitude, -magnitude, magnitude])
            .giving_exactly("y", [1.0, -1.0, 1.0]);
        check(&device, &case)?;
    }

    #[test]
    fn equal_logits_cost_the_logarithm_of_their_number(
        device in simulators(),
        dtype in select(&FLOATS[..]),
        logit in -100.0..100.0_f64,
        smoothing in 0.0..1.0_f32,
        classes in 1..3000_usize,
    ) {
        let case = Case::new(kind("ce-fwd"), dtype, 2, classes)
            .setting(|it: &mut CrossEntropy| it.loss_options.label_smoothing = smoothing)
            .holding("logits", logit)
            .holding("targets", (classes / 2) as f64)
            .giving("loss", (classes as f64).ln());
        check(&device, &case)?;
    }
}
