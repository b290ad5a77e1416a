//! Inputs on which divergences go wrong.

use super::with_beta;
use crate::{
    DType,
    raw::Divergence,
    spec::{Case, FLOATS, Kind, Table, Values},
};

/// Each divergence of q = [1/2, 1/2] and p = [3/4, 1/4], and its gradient's last value at a temperature of 2.
const KNOWN: [(&str, f32, f64, f64); 3] = [
    ("kl", 0.0, 0.130812036, 0.125),
    ("jsd", 0.5, 0.0338220756, 0.0319266015),
    ("reverse", 1.0, 0.143841036, 0.137326536),
];
const WIDTHS: [usize; 4] = [3, 75, 1032, 70_000];

pub fn add(table: &mut Table, kind: Kind) {
    table.add_common("every-term", |dtype, classes| {
        kind.with_every_term(Case::full(kind, dtype, 5, classes))
    });
    table.add_aligned_and_ragged("hard/no-rows", |dtype, classes| {
        Case::full(kind, dtype, 0, classes)
    });
    for (name, beta, divergence, slope) in KNOWN {
        let usual = |dtype, rows, classes| with_beta(Case::usual(kind, dtype, rows, classes), beta);
        let group = |group: &str| format!("{group}-{name}");
        let widths = [75, 1032, 32_064, 151_936];
        table.add_across(
            &group("option/in-place"),
            &FLOATS,
            &widths,
            |dtype, classes| {
                let case = usual(dtype, 5, classes).with(&["mask", "divisor"]);
                case.per_row("upstream").in_place("gradient", "student")
            },
        );
        table.add_option(kind, &group("alone"), |case| {
            with_beta(case, beta).without("gradient")
        });
        table.add_option(kind, &group("capped"), |case| {
            with_beta(kind.with_every_term(case), beta)
        });

        // The least finite value is how models mask a class, too.
        for (masking, mask) in [("infinite", f64::NEG_INFINITY), ("finite", -3e38)] {
            let group = group(&format!("hard/{masking}-mask"));
            table.add_across(&group, &[DType::F32], &WIDTHS, |dtype, classes| {
                let ending = |rest, ends: [f64; 2], masked_row| {
                    Values::new(move |row, at| match (at + 2).checked_sub(classes) {
                        _ if row == 1 => masked_row,
                        place => place.map_or(rest, |place| ends[place]),
                    })
                };
                usual(dtype, 2, classes)
                    .setting(|it: &mut Divergence| it.definition.temperature = 2.0)
                    .holding("student", ending(mask, [0.0, 0.0], f64::NAN))
                    .holding("teacher", ending(mask, [9f64.ln(), 0.0], f64::NAN))
                    .holding("mask", [[1.0], [0.0]])
                    .giving("divergence", [[divergence], [0.0]])
                    .giving("gradient", ending(0.0, [-slope, slope], 0.0))
            });
        }
        table.add_aligned_and_ragged(&group("hard/one-side-lacks-classes"), |dtype, classes| {
            // In turn: some classes of either side, and all of them; then a NaN, and an infinity.
            let lacking = |side| {
                Values::new(move |row, at| match (row % 2 == side).then_some(row / 2) {
                    Some(0) if at % 3 == 1 => f64::NEG_INFINITY,
                    Some(1) => f64::NEG_INFINITY,
                    Some(2) if at == 70 => f64::NAN,
                    Some(3) if at == 70 => f64::INFINITY,
                    _ => (at * (side + 2) % 7) as f64,
                })
            };
            (usual(dtype, 8, classes).holding("student", lacking(0))).holding("teacher", lacking(1))
        });
        // The teacher's second class is 2^95 times as likely as the student's.
        table.add_across(
            &group("hard/vast-ratio"),
            &[DType::F32],
            &[3, 75],
            |dtype, classes| {
                usual(dtype, 2, classes)
                    .setting(|it: &mut Divergence| it.definition.temperature = 1.0)
                    .holding("student", [0.0, -66.0, 1.0])
                    .holding("teacher", 0.0)
            },
        );
        table.add_across(&group("hard/equal"), &FLOATS, &WIDTHS, |dtype, classes| {
            let logits = || Values::new(|row, at| (at * 37 % 101) as f64 / 8.0 - 90.0 * row as f64);
            usual(dtype, 2, classes)
                .holding("student", logits())
                .holding("teacher", logits())
                .giving_exactly("divergence", 0.0)
        });
    }
}
