//! What the products with an epilogue refuse, and how narrow the bounds of `rowfuse check` are for them.
#![cfg(feature = "cli")]

use rowfuse::{
    Activation::{Gelu, GeluTanh},
    Architecture::{self, Sm80, Sm90},
    DType::{Bf16, E5M2, U8},
    Device, Error, Stream,
    check::{Call, Case, Tester, kind},
    raw::*,
};

const ONLY_ON_HOPPER: [&str; 9] = [
    "linear-fp8",
    "cast-fp8",
    "glu-bwd-fp8",
    "linear-glu-fwd",
    "linear-glu-bwd",
    "linear-log-probs-fwd",
    "linear-log-probs-bwd",
    "experts-fwd",
    "experts-bwd",
];

fn card(architecture: Architecture) -> Device {
    Device::dry_run(Device::simulator(architecture, 0).info().clone())
}

/// With every operand, at made-up addresses.
fn call(name: &str) -> Call {
    let case = Case::full(kind(name), Bf16, 5, kind(name).column_multiple().max(16));
    case.planned(&card(Sm90)).unwrap().unplaced()
}

/// Its error, which must come before any launch.
fn refusal(device: &Device, call: &Call) -> Option<Error> {
    // SAFETY: a dry run touches no memory.
    let error = unsafe { call.launch(&Stream::new(device).unwrap()) }.err();
    assert_eq!(
        device.take_launches().is_empty(),
        error.is_some(),
        "{error:?}"
    );
    error
}

#[test]
fn another_card_is_a_typed_error() {
    for name in ONLY_ON_HOPPER {
        assert_eq!(refusal(&card(Sm90), &call(name)), None);
        let error = refusal(&card(Sm80), &call(name)).expect(name);
        assert_eq!(error.argument(), Some("device"));
    }
}

#[test]
fn a_spoilt_operand_is_a_typed_error_before_any_launch() {
    type Spoil = fn(&mut Matrix);
    // Where two sizes differ, either operand may be blamed.
    let spoilers: [(&str, bool, Spoil); 5] = [
        ("null", true, |it| it.address = 0),
        ("misaligned", true, |it| it.address += 1),
        ("of another type", true, |it| it.dtype = E5M2),
        ("narrower", false, |it| it.columns -= 1),
        ("empty, and as wide as can be", false, |it| {
            (it.rows, it.columns) = (0, usize::MAX - 7)
        }),
    ];
    let device = card(Sm90);
    for name in ONLY_ON_HOPPER.into_iter().chain(["linear-ce"]) {
        for (index, (operand, matrix)) in call(name).operands().into_iter().enumerate() {
            let Some(matrix) = matrix.filter(|it| !it.is_empty()) else {
                continue;
            };
            for (flaw, is_named, spoil) in spoilers {
                let (mut spoilt, mut changed) = (call(name), matrix);
                spoil(&mut changed);
                if (matrix.dtype, changed.dtype) == (U8, E5M2) {
                    continue;
                }
                spoilt.put_operand(index, changed);
                let what = format!("{name}: {} is {flaw}", operand.name);
                let error = refusal(&device, &spoilt).expect(&what);
                let is_blamed = error
                    .argument()
                    .is_some_and(|it| !is_named || it == operand.name);
                assert!(is_blamed, "{what}: {error}");
            }
        }
    }
}

#[test]
fn a_slightly_wrong_result_is_beyond_the_bounds() {
    fn judge<K: rowfuse_ops::Operands>(name: &str, right: fn(&mut K), wrong: fn(&mut K)) {
        let case =
            Case::usual(kind(name), Bf16, 5, kind(name).column_multiple().max(16)).setting(right);
        let launch = |call: &Call, stream: &Stream| {
            let mut call = call.clone();
            wrong(call.as_concrete_mut());
            // SAFETY: the tester keeps the operands live.
            unsafe { call.launch(stream) }
        };
        let mut tester = Tester::new(&Device::simulator(Sm90, 0)).unwrap();
        let error = tester.check_with(&case, &launch).expect_err(name);
        assert!(
            error.to_string().contains("differs from the reference"),
            "{name}: {error:#}"
        );
    }
    judge::<LinearGlu>(
        "linear-glu-fwd",
        |it| it.activation = Gelu,
        |it| it.activation = GeluTanh,
    );
    judge::<LinearGluBackward>(
        "linear-glu-bwd",
        |it| it.activation = Gelu,
        |it| it.activation = GeluTanh,
    );
    judge::<Experts>(
        "experts-fwd",
        |it| it.activation = Gelu,
        |it| it.activation = GeluTanh,
    );
    judge::<ExpertsBackward>(
        "experts-bwd",
        |it| it.activation = Gelu,
        |it| it.activation = GeluTanh,
    );
    judge::<GluBackwardFp8>(
        "glu-bwd-fp8",
        |it| it.activation = Gelu,
        |it| it.activation = GeluTanh,
    );
    // In the second step, each row gets another's scale.
    judge::<LinearFp8>("linear-fp8", |_| (), |it| it.x_scales.row_stride -= 4);
    judge::<LinearCrossEntropy>("linear-ce", |_| (), |it| it.head.logit_scale = 1.001);
    judge::<LinearLogProbs>(
        "linear-log-probs-fwd",
        |_| (),
        |it| it.head.logit_scale = 1.001,
    );
    judge::<LinearDivergence>(
        "linear-divergence",
        |_| (),
        |it| it.definition.temperature = 1.001,
    );
    judge::<LinearLogProbsBackward>(
        "linear-log-probs-bwd",
        |_| (),
        |it| it.head.logit_scale = 1.001,
    );
}
