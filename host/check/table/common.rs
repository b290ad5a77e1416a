//! The calls that models make, on dense operands. They reach every entry, by plans that are spelt out.

use super::{Size, Table};
use crate::{
    DType::{self, *},
    Norm,
    Schedule::{self, *},
    check::{Case, FLOATS, Kind, PlanChoice, PlanChoice::*, Role::*},
};

/// Just under a power of two of spans, so that a thread gets exactly the steps that a plan asks for.
const ALIGNED: usize = 496;
const RAGGED: usize = 491;

pub fn add(table: &mut Table) {
    for kind in Kind::ALL {
        for dtype in FLOATS {
            for columns in [ALIGNED, RAGGED] {
                for (name, case) in variants(kind, dtype, 5, columns) {
                    let group = format!("common/{name}");
                    for case in table.take_routes(&case, &routes(kind)) {
                        table.add(Size::Small, &group, case);
                    }
                    for case in table.schedules(&case) {
                        table.add(Size::Medium, &group, case);
                    }
                }
            }
        }
        many_turns(table, kind);
    }
    fused_transposes(table);
    longer_sums(table);
    narrow_teams(table);
    narrow_rows(table);
    out_of_step(table);
    rows_past_the_end(table);
    wide_grids(table);
    sums_first(table);
}

/// Where dx overwrites dy, the sums down the columns have a launch of their own.
fn sums_first(table: &mut Table) {
    for dtype in FLOATS {
        for columns in [ALIGNED, RAGGED] {
            let case = Case::usual(Kind::Backward(Norm::Layer), dtype, 5, columns);
            let case = case.in_place(Dx, Dy).set(|it| it.plan = Steps(2));
            table.add(Size::Small, "common/sums-first", case);
        }
    }
}

/// Backwards whose threads keep the sums of three or four spans, over several turns.
fn longer_sums(table: &mut Table) {
    let margin = table.device.info().multiprocessors - 2;
    for dtype in [F16, Bf16] {
        let usual = |norm, columns| Case::usual(Kind::Backward(norm), dtype, 53, columns);
        let cases = [
            (usual(Norm::Rms, 376), 3),
            (usual(Norm::Rms, 371), 3),
            (usual(Norm::Rms, 368).with(&[Dsum]), 3),
            (usual(Norm::Rms, ALIGNED), 4),
            (usual(Norm::Layer, 376), 3),
        ];
        for (case, steps) in cases {
            let case = case.set(|it| (it.plan, it.options.sm_margin) = (KeptSums(steps), margin));
            table.add(Size::Small, "common/longer-sums", case);
        }
    }
}

/// Plans with too few threads for the fringe of a ragged row.
fn narrow_teams(table: &mut Table) {
    for kind in Kind::ALL {
        let case = Case::usual(kind, Bf16, 21, 29).set(|it| it.plan = Steps(4));
        table.add(Size::Small, "common/narrow-teams", case);
    }
}

/// Every remainder of a width, where a warp has several rows and a block every alignment.
fn narrow_rows(table: &mut Table) {
    let margin = table.device.info().multiprocessors - 2;
    for (columns, dtype) in (65..=73).zip([Bf16, F16].into_iter().cycle()) {
        for kind in Kind::ALL {
            let plan = match kind {
                Kind::Backward(_) => KeptSums(2),
                _ => Steps(2),
            };
            let case = Case::usual(kind, dtype, 83, columns).set(|it| it.plan = plan);
            table.add(Size::Small, "common/narrow-rows", case.clone());
            table.add(
                Size::Small,
                "common/narrow-rows-in-turns",
                case.set(|it| it.options.sm_margin = margin),
            );
        }
    }
}

/// One operand that is not aligned where the others are must keep a call from the entries in step.
fn out_of_step(table: &mut Table) {
    for dtype in [F16, Bf16] {
        for role in [X, Weight] {
            let shifted = |kind, columns| Case::usual(kind, dtype, 19, columns).shifted(role, 3);
            let [forward, backward] = [Kind::Forward(Norm::Rms), Kind::Backward(Norm::Rms)];
            for (case, plan) in [
                (shifted(forward, RAGGED), Steps(2)),
                (shifted(backward, RAGGED), KeptSums(2)),
                (shifted(backward, 371), KeptSums(3)),
            ] {
                table.add(
                    Size::Small,
                    &format!("common/out-of-step-{role:?}"),
                    case.set(|it| it.plan = plan),
                );
            }
        }
    }
}

/// One turn of three blocks with four teams. The rows that they fetch ahead do not exist, but their
/// addresses must still be aligned.
fn rows_past_the_end(table: &mut Table) {
    let case =
        Case::usual(Kind::Backward(Norm::Rms), Bf16, 11, RAGGED).set(|it| it.plan = KeptSums(2));
    table.add(Size::Small, "common/rows-past-the-end", case);
}

/// Enough blocks to give each rows of one alignment, over several turns. Rows of 488 and 1000
/// columns are aligned, but only every other one starts on a sector.
fn wide_grids(table: &mut Table) {
    let margin = table.device.info().multiprocessors.saturating_sub(8);
    for norm in [Norm::Rms, Norm::Layer] {
        for (columns, plan) in [
            (492, Cluster(2)),
            (488, Cluster(2)),
            (996, KeptSums(2)),
            (1000, KeptSums(2)),
        ] {
            let case = Case::usual(Kind::Backward(norm), Bf16, 70, columns)
                .set(|it| it.options.sm_margin = margin);
            for case in table.take_routes(&case, &[(Auto, plan)]) {
                table.add(Size::Small, "common/wide-grids", case);
            }
        }
    }
}

/// Half a band, and several with half of the last, in rows that do and do not fill their teams.
fn fused_transposes(table: &mut Table) {
    for dtype in [F16, Bf16] {
        for (rows, columns) in [(16, 8), (48, ALIGNED), (112, 512)] {
            let kind = Kind::Forward(Norm::Rms);
            let usual = Case::usual(kind, dtype, rows, columns).quantized(E4M3);
            let residual = Case::usual(kind, dtype, rows, columns)
                .with(&[Residual, Sum])
                .quantized_by_row(E5M2);
            for (name, case) in [("usual", usual), ("residual", residual)] {
                let group = format!("common/fused-transpose/{name}");
                let routes = [(Tiled, Transposing(4)), (Tiled, Transposing(8))];
                for case in table.take_routes(&case.with(&[Transposed]), &routes) {
                    table.add(Size::Small, &group, case);
                }
            }
        }
    }
}

fn routes(kind: Kind) -> Vec<(Schedule, PlanChoice)> {
    let (schedules, mut routes): (&[_], _) = match kind {
        Kind::Forward(_) => (&[Tiled, Persistent], vec![(Gather, Steps(2))]),
        Kind::Backward(_) => (&[Auto], vec![(Auto, KeptSums(2))]),
        Kind::CrossEntropy | Kind::CrossEntropyBackward => (&[Auto], vec![]),
    };
    for &schedule in schedules {
        routes.extend([1, 2, 4].map(|steps| (schedule, Steps(steps))));
    }
    routes.extend([(schedules[0], Looping), (schedules[0], Cluster(2))]);
    routes
}

/// On two multiprocessors, a few rows make each team reuse its shared memory on any device.
fn many_turns(table: &mut Table, kind: Kind) {
    let margin = table.device.info().multiprocessors - 2;
    for columns in [ALIGNED, RAGGED] {
        let case = Case::usual(kind, Bf16, 37, columns).set(|it| it.options.sm_margin = margin);
        let mut routes = routes(kind);
        if let Kind::Forward(_) = kind {
            routes.push((Persistent, Cluster(2)));
        }
        for case in table.take_routes(&case, &routes) {
            table.add(Size::Small, "common/many-turns", case);
        }
    }
}

fn variants(kind: Kind, dtype: DType, rows: usize, columns: usize) -> Vec<(&'static str, Case)> {
    let usual = || Case::usual(kind, dtype, rows, columns);
    let full = Case::full(kind, dtype, rows, columns);
    let mut variants = vec![
        ("bare", Case::new(kind, dtype, rows, columns)),
        ("usual", usual()),
    ];
    match kind {
        Kind::Forward(_) => variants.extend([
            ("f32-weight", usual().typed(Weight, F32)),
            ("residual", usual().with(&[Residual, Sum])),
            ("bias", usual().with(&[Bias])),
            // The transposed rows are aligned only if they have 16 elements.
            (
                "fp8",
                usual()
                    .quantized(E4M3)
                    .with(&[Transposed])
                    .set(|it| it.rows = 16),
            ),
            ("full", full.quantized_by_row(E5M2)),
        ]),
        Kind::Backward(_) => variants.extend([
            ("dsum", usual().with(&[Dsum])),
            ("wide", usual().typed(X, F32)),
            ("full", full.typed(X, F32)),
        ]),
        Kind::CrossEntropy | Kind::CrossEntropyBackward => {
            variants.push(("full", full.with_every_loss_term()));
        }
    }
    variants
}
