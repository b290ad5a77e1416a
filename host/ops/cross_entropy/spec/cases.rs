//! Cross-entropy's own cases: its options, and the inputs on which it goes wrong.

use super::{BACKWARD, Defining, FORWARD};
use crate::{
    DType::{self, *},
    Reduction,
    raw::{CrossEntropy, CrossEntropyBackward},
    spec::{Case, FLOATS, Kind, PlanChoice, Size, Table, Values},
};

const BOTH: [Kind; 2] = [FORWARD, BACKWARD];
const WIDTHS: [usize; 3] = [4, 75, 1032];

/// The loss and its gradient.
fn fused(dtype: DType, rows: usize, classes: usize) -> Case {
    Case::usual(FORWARD, dtype, rows, classes)
}

pub fn options(table: &mut Table, kind: Kind) {
    table.add_common("full", |dtype, classes| {
        kind.with_every_term(Case::full(kind, dtype, 5, classes))
    });
    table.add_common("smoothed", |dtype, classes| {
        Case::usual(kind, dtype, 5, classes)
            .defining(|loss| (loss.label_smoothing, loss.z_loss) = (0.1, 0.01))
    });
    table.add_common("capped", |dtype, classes| {
        Case::usual(kind, dtype, 5, classes).defining(|loss| loss.softcap = Some(30.0))
    });
    // One logit decides whether the second row's warp has them all near the centre of the cap.
    for (name, far) in [
        ("above", 100.0),
        ("below", -100.0),
        ("at-the-edge", -33.0),
        ("past-the-edge", -33.25),
    ] {
        for dtype in [F16, Bf16] {
            let case = Case::usual(kind, dtype, 5, 1016)
                .defining(|loss| loss.softcap = Some(30.0))
                .holding("logits", Values::ending_second_row(far, 1016))
                .set(|it| it.plan = PlanChoice::Steps(4));
            table.add(Size::Small, &format!("common/one-logit-{name}"), case);
        }
    }
    // Some spans lie within it, and some do not.
    table.add_across("option/small-cap", &FLOATS, &WIDTHS, |dtype, classes| {
        Case::usual(kind, dtype, 5, classes).defining(|loss| loss.softcap = Some(3.0))
    });
    table.add_option(kind, "large-cap", |case| {
        case.defining(|loss| loss.softcap = Some(1e4))
    });
    for (dtype, reduction) in [
        (F32, Reduction::None),
        (I64, Reduction::Sum),
        (I32, Reduction::Sum),
    ] {
        table.add_option(kind, &format!("{dtype}-divisor"), |case| {
            case.typed("divisor", dtype)
                .defining(|loss| loss.reduction = reduction)
        });
    }
    table.add_option(kind, "narrow-scalars", |case| {
        let roles = ["upstream"]
            .into_iter()
            .chain(case.has("loss").then_some("loss"));
        roles.fold(case, |case, role| {
            let dtype = case.dtype;
            case.typed(role, dtype)
        })
    });
    // So many that a cluster adds them up.
    let many = Case::full(kind, Bf16, 9001, 8);
    table.add(Size::Small, "common/many-targets", many);
    table.add_option(kind, "i32-targets", |case| case.typed("targets", I32));
    table.add_option(kind, "row-upstream", |case| case.per_row("upstream"));
    table.add_option(kind, "all-smoothing", |case| {
        case.defining(|loss| loss.label_smoothing = 1.0)
    });
}

pub fn hard(table: &mut Table) {
    let alone = Case::new(FORWARD, Bf16, 5, 64).defining(|loss| loss.label_smoothing = 0.1);
    table.add(Size::Small, "common/smoothed-alone", alone);
    extreme_logits(table);
    ignored_rows(table);
    bad_targets(table);
    upstream_gradients(table);
    every_loss(table);
}

fn extreme_logits(table: &mut Table) {
    let uniform = |dtype, classes: usize| {
        fused(dtype, 1, classes)
            .holding("logits", -20.0)
            .holding("targets", 0.0)
            .giving("loss", (classes as f64).ln())
    };
    table.add_hard("padding-as-classes", 3, uniform);
    let gpt2 = uniform(F32, 50257).giving("loss", 10.824905);
    table.add(Size::Medium, "hard/padding-as-classes", gpt2);

    let masked = |dtype, classes: usize| {
        let ending = move |rest: f64, ends: [f64; 2]| {
            Values::new(move |_, at| (at + 2).checked_sub(classes).map_or(rest, |at| ends[at]))
        };
        fused(dtype, 1, classes)
            .holding("logits", ending(f64::NEG_INFINITY, [0.0, 0.0]))
            .holding("targets", (classes - 1) as f64)
            .giving("loss", std::f64::consts::LN_2)
            .giving("gradient", ending(0.0, [0.5, -0.5]))
    };
    table.add_hard("masked-logits", 2, masked);
    table.add(Size::Medium, "hard/masked-logits", masked(F32, 128_256));

    for kind in BOTH {
        table.add_across("hard/large-logits", &FLOATS, &WIDTHS, |dtype, classes| {
            Case::usual(kind, dtype, 3, classes).holding("logits", [1000.0, -1000.0, 996.0])
        });
        // An f32 log-sum-exp of these rounds to the logits, and so says nothing of their number.
        table.add_across(
            "hard/huge-logits",
            &[F32, Bf16],
            &[4, 256],
            |dtype, classes| {
                let gradient = Values::new(move |_, at| 1.0 / classes as f64 - f64::from(at == 0));
                Case::new(kind, dtype, 1, classes)
                    .with(&["gradient"])
                    .holding("logits", 2f64.powi(27))
                    .holding("targets", 0.0)
                    .giving_exactly("gradient", gradient)
            },
        );
        table.add_across(
            "hard/masked-and-capped",
            &FLOATS,
            &WIDTHS,
            |dtype, classes| {
                kind.with_every_term(Case::usual(kind, dtype, 3, classes))
                    .holding("logits", [f64::NEG_INFINITY, 2.0, 60000.0, -0.01])
            },
        );
    }
}

fn ignored_rows(table: &mut Table) {
    table.add_hard("ignored-in-mean", 4, |dtype, classes| {
        let gradient = Values::new(move |row, at| match row {
            0 => 1.0 / classes as f64 - f64::from(at == 1),
            _ => 0.0,
        });
        fused(dtype, 2, classes)
            .holding("logits", 0.0)
            .holding("targets", [[1.0], [-100.0]])
            .giving("loss", (classes as f64).ln())
            .giving("gradient", gradient)
    });
    for (reduction, is_zero, loss) in [
        (Reduction::Mean, false, f64::NAN),
        (Reduction::Mean, true, 0.0),
        (Reduction::Sum, false, 0.0),
    ] {
        for rows in [0, 3] {
            let group = format!("hard/no-valid-target-{reduction:?}-{loss}");
            table.add_aligned_and_ragged(&group, |dtype, classes| {
                fused(dtype, rows, classes)
                    .defining(|loss| loss.reduction = reduction)
                    .defining(|loss| loss.empty_mean_is_zero = is_zero)
                    .holding("targets", -100.0)
                    .giving_exactly("loss", loss)
                    .giving_exactly("gradient", 0.0)
            });
        }
    }
    for kind in BOTH {
        table.add_aligned_and_ragged("hard/ignored-class", |dtype, classes| {
            Case::full(kind, dtype, 5, classes)
                .defining(|loss| loss.ignore_index = 2)
                .holding("targets", [[2.0], [1.0], [3.0]])
        });
        table.add_aligned_and_ragged("hard/no-rows", |dtype, classes| {
            kind.with_every_term(Case::full(kind, dtype, 0, classes))
        });
    }
}

fn bad_targets(table: &mut Table) {
    let past_32_bits = 4_294_967_297.0;
    for (name, target) in [
        ("n", None),
        ("negative", Some(-1.0)),
        ("long", Some(past_32_bits)),
    ] {
        let group = format!("hard/bad-target-{name}");
        table.add_across(
            &group,
            &FLOATS,
            &[4, 75, 1032, 128_256],
            |dtype, classes| {
                fused(dtype, 1, classes)
                    .with(&["class_weights"])
                    .holding("logits", 0.0)
                    .holding("targets", target.unwrap_or(classes as f64))
                    .giving("loss", f64::NAN)
                    .giving_exactly("bad_target", 1.0)
            },
        );
    }
    for kind in BOTH {
        for reduction in [Reduction::None, Reduction::Mean] {
            let group = format!("hard/bad-among-good-{reduction:?}");
            table.add_aligned_and_ragged(&group, |dtype, classes| {
                Case::full(kind, dtype, 4, classes)
                    .defining(|loss| loss.reduction = reduction)
                    .typed("targets", I32)
                    .holding(
                        "targets",
                        [[1.0], [i32::MIN.into()], [0.0], [i32::MAX.into()]],
                    )
            });
        }
    }
    table.add_option(FORWARD, "denominator", |case| {
        case.with(&["class_weights", "denominator"])
    });
    table.add_aligned_and_ragged("hard/flag-is-kept", |dtype, classes| {
        let case = fused(dtype, 2, classes).holding("bad_target", 1.0);
        case.giving_exactly("bad_target", 1.0)
    });
}

fn upstream_gradients(table: &mut Table) {
    // Before the loss scale, these gradients are below the smallest f16.
    for kind in BOTH {
        table.add_across("hard/loss-scale", &[F16], &[16, 19], |dtype, classes| {
            Case::usual(kind, dtype, 300, classes)
                .holding("logits", [0.0, -12.0, -14.0])
                .holding("upstream", 65536.0)
        });
    }
    table.add_aligned_and_ragged("hard/expected-upstream", |dtype, classes| {
        fused(dtype, 3, classes).setting(|it: &mut CrossEntropy| it.expected_upstream = Some(0.25))
    });
    for upstream in [0.25, 1.0] {
        table.add_aligned_and_ragged(
            &format!("hard/expected-and-{upstream}"),
            |dtype, classes| {
                Case::full(BACKWARD, dtype, 7, classes)
                    .setting(|it: &mut CrossEntropyBackward| it.held_upstream = Some(0.25))
                    .holding("upstream", upstream)
            },
        );
    }
    // The gradient starts out random here, so a row that is written shows.
    for (name, per_row, upstream) in [
        ("one", false, Values::from(1.0)),
        ("two", false, Values::from(2.0)),
        (
            "mixed",
            true,
            Values::from([[1.0], [0.5], [1.0], [1.0], [3.0]]),
        ),
    ] {
        table.add_aligned_and_ragged(&format!("hard/unit-gradient-{name}"), |dtype, classes| {
            let case = Case::new(BACKWARD, dtype, 7, classes)
                .setting(|it: &mut CrossEntropyBackward| it.held_upstream = Some(1.0))
                .holding("upstream", upstream.clone());
            if per_row {
                case.per_row("upstream")
            } else {
                case
            }
        });
    }
}

/// Every combination of the loss's terms, with every reduction.
fn every_loss(table: &mut Table) {
    for kind in BOTH {
        for reduction in [Reduction::None, Reduction::Sum, Reduction::Mean] {
            for terms in 0..16 {
                let has = |term: u32| terms >> term & 1 == 1;
                let group = format!("option/{reduction:?}-terms-{terms:04b}");
                table.add_across(
                    &group,
                    &FLOATS,
                    &[[272, 75][terms % 3 % 2]],
                    |dtype, columns| {
                        let case = Case::usual(kind, dtype, 5, columns).defining(|loss| {
                            loss.reduction = reduction;
                            loss.label_smoothing = if has(0) { 0.1 } else { 0.0 };
                            loss.z_loss = if has(1) { 0.01 } else { 0.0 };
                            loss.softcap = has(2).then_some(5.0);
                        });
                        case.with(if has(3) { &["class_weights"] } else { &[] })
                    },
                );
            }
        }
    }
}
