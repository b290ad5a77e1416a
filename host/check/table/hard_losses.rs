//! Inputs on which cross-entropy goes wrong.

use super::{Size, Table};
use crate::{
    DType::{self, *},
    Reduction,
    check::{Case, FLOATS, Kind, Role::*, Values},
};

const BOTH: [Kind; 2] = [Kind::CrossEntropy, Kind::CrossEntropyBackward];
const WIDTHS: [usize; 3] = [4, 75, 1032];

/// The loss and its gradient.
fn fused(dtype: DType, rows: usize, classes: usize) -> Case {
    Case::usual(Kind::CrossEntropy, dtype, rows, classes)
}

pub fn add(table: &mut Table) {
    extreme_logits(table);
    ignored_rows(table);
    bad_targets(table);
    upstream_gradients(table);
}

fn extreme_logits(table: &mut Table) {
    let uniform = |dtype, classes: usize| {
        fused(dtype, 1, classes)
            .holding(Logits, -20.0)
            .holding(Targets, 0.0)
            .giving(Loss, (classes as f64).ln())
    };
    table.add_hard("padding-as-classes", 3, uniform);
    let gpt2 = uniform(F32, 50257).giving(Loss, 10.824905);
    table.add(Size::Medium, "hard/padding-as-classes", gpt2);

    let masked = |dtype, classes: usize| {
        let ending = move |rest: f64, ends: [f64; 2]| {
            Values::new(move |_, at| (at + 2).checked_sub(classes).map_or(rest, |at| ends[at]))
        };
        fused(dtype, 1, classes)
            .holding(Logits, ending(f64::NEG_INFINITY, [0.0, 0.0]))
            .holding(Targets, (classes - 1) as f64)
            .giving(Loss, std::f64::consts::LN_2)
            .giving(Gradient, ending(0.0, [0.5, -0.5]))
    };
    table.add_hard("masked-logits", 2, masked);
    table.add(Size::Medium, "hard/masked-logits", masked(F32, 128_256));

    for kind in BOTH {
        table.add_across("hard/large-logits", &FLOATS, &WIDTHS, |dtype, classes| {
            Case::usual(kind, dtype, 3, classes).holding(Logits, [1000.0, -1000.0, 996.0])
        });
        // An f32 log-sum-exp of these rounds to the logits, and so says nothing of their number.
        table.add_across(
            "hard/huge-logits",
            &[F32, Bf16],
            &[4, 256],
            |dtype, classes| {
                let gradient = Values::new(move |_, at| 1.0 / classes as f64 - f64::from(at == 0));
                Case::new(kind, dtype, 1, classes)
                    .with(&[Gradient])
                    .holding(Logits, 2f64.powi(27))
                    .holding(Targets, 0.0)
                    .giving_exactly(Gradient, gradient)
            },
        );
        table.add_across(
            "hard/masked-and-capped",
            &FLOATS,
            &WIDTHS,
            |dtype, classes| {
                Case::usual(kind, dtype, 3, classes)
                    .with_every_loss_term()
                    .holding(Logits, [f64::NEG_INFINITY, 2.0, 60000.0, -0.01])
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
            .holding(Logits, 0.0)
            .holding(Targets, [[1.0], [-100.0]])
            .giving(Loss, (classes as f64).ln())
            .giving(Gradient, gradient)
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
                    .set(|case| case.loss.reduction = reduction)
                    .set(|case| case.loss.empty_mean_is_zero = is_zero)
                    .holding(Targets, -100.0)
                    .giving_exactly(Loss, loss)
                    .giving_exactly(Gradient, 0.0)
            });
        }
    }
    for kind in BOTH {
        table.add_aligned_and_ragged("hard/ignored-class", |dtype, classes| {
            Case::full(kind, dtype, 5, classes)
                .set(|case| case.loss.ignore_index = 2)
                .holding(Targets, [[2.0], [1.0], [3.0]])
        });
        table.add_aligned_and_ragged("hard/no-rows", |dtype, classes| {
            Case::full(kind, dtype, 0, classes).with_every_loss_term()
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
                    .with(&[ClassWeights])
                    .holding(Logits, 0.0)
                    .holding(Targets, target.unwrap_or(classes as f64))
                    .giving(Loss, f64::NAN)
                    .giving_exactly(BadTarget, 1.0)
            },
        );
    }
    for kind in BOTH {
        for reduction in [Reduction::None, Reduction::Mean] {
            let group = format!("hard/bad-among-good-{reduction:?}");
            table.add_aligned_and_ragged(&group, |dtype, classes| {
                Case::full(kind, dtype, 4, classes)
                    .set(|case| case.loss.reduction = reduction)
                    .typed(Targets, I32)
                    .holding(
                        Targets,
                        [[1.0], [i32::MIN.into()], [0.0], [i32::MAX.into()]],
                    )
            });
        }
    }
    table.add_aligned_and_ragged("hard/flag-is-kept", |dtype, classes| {
        let case = fused(dtype, 2, classes).holding(BadTarget, 1.0);
        case.giving_exactly(BadTarget, 1.0)
    });
}

fn upstream_gradients(table: &mut Table) {
    // Before the loss scale, these gradients are below the smallest f16.
    for kind in BOTH {
        table.add_across("hard/loss-scale", &[F16], &[16, 19], |dtype, classes| {
            Case::usual(kind, dtype, 300, classes)
                .holding(Logits, [0.0, -12.0, -14.0])
                .holding(Upstream, 65536.0)
        });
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
            Case::new(Kind::CrossEntropyBackward, dtype, 7, classes)
                .set(|case| (case.holds_unit_gradient, case.upstream_per_row) = (true, per_row))
                .holding(Upstream, upstream.clone())
        });
    }
}
