//! What holds for any shape, layout and options, on the simulator.

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use rowfuse::{
    Architecture, DType, Device, Norm, Reduction, Schedule,
    check::{Case, FLOATS, Kind, Role::*, Tester, random_case_within},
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
        (kind, dtype, schedule) in (select(&Kind::ALL[..]), select(&FLOATS[..]), schedules()),
        (before, rows, after) in (0..20_usize, 1..4_usize, 0..20_usize),
        columns in 1..700_usize,
    ) {
        let mut case = Case::usual(kind, dtype, before + rows + after, columns).scheduled(schedule);
        case.options.batch_invariant = true;
        case.loss.reduction = Reduction::Sum;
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
        let case = Case::new(Kind::Forward(Norm::Rms), dtype, 2, columns)
            .scheduled(schedule)
            .set(|case| case.eps = 0.0)
            .holding(X, [magnitude, -magnitude, magnitude])
            .giving_exactly(Y, [1.0, -1.0, 1.0]);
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
        let case = Case::new(Kind::CrossEntropy, dtype, 2, classes)
            .set(|case| case.loss.label_smoothing = smoothing)
            .holding(Logits, logit)
            .holding(Targets, (classes / 2) as f64)
            .giving(Loss, (classes as f64).ln());
        check(&device, &case)?;
    }
}
