//! Plans that reach the entries which the common calls do not.

use crate::{
    DType::*,
    Norm::*,
    Schedule::{Auto, Persistent},
    ops::norm::spec::{backward, forward},
    spec::{ALIGNED, Case, FLOATS, PlanChoice::*, RAGGED, Size, Table},
};

pub fn add(table: &mut Table) {
    sums_first(table);
    longer_sums(table);
    out_of_step(table);
    rows_past_the_end(table);
    wide_grids(table);
    three_steps(table);
    in_registers(table);
    for dtype in [F16, Bf16] {
        let case = Case::new(forward(Layer), dtype, 5, ALIGNED).with(&["weight"]);
        table.add(
            Size::Small,
            "common/no-bias",
            case.set(|it| it.plan = Steps(4)),
        );
    }
}

fn three_steps(table: &mut Table) {
    for (columns, steps) in [(88, 3), (760, 3), (1144, 9)] {
        for (group, make) in [
            ("common/three-steps", Case::usual as fn(_, _, _, _) -> _),
            ("common/three-steps-bare", Case::new),
        ] {
            let case = make(forward(Layer), Bf16, 37, columns).set(|it| it.plan = Steps(steps));
            table.add(Size::Small, group, case);
        }
    }
}

fn in_registers(table: &mut Table) {
    for dtype in [F16, Bf16] {
        let usual = |kind, columns| Case::usual(kind, dtype, 5, columns);
        let once = |columns| usual(forward(Rms), columns).scheduled(Persistent);
        let summed = once(ALIGNED).with(&["residual", "sum"]);
        let cases = [
            ("aligned", once(ALIGNED)),
            ("ragged", once(RAGGED).in_place("y", "x")),
            ("residual", summed.in_place("sum", "residual")),
            ("ragged", usual(backward(Rms), RAGGED)),
        ];
        for (name, case) in cases {
            for steps in [1, 2] {
                let case = case.clone().set(|it| it.plan = InRegisters(steps));
                table.add(Size::Small, &format!("common/held-{name}"), case);
            }
        }
    }
}

/// Where dx overwrites dy, the sums down the columns have a launch of their own.
fn sums_first(table: &mut Table) {
    for dtype in FLOATS {
        for columns in [ALIGNED, RAGGED] {
            let case = Case::usual(backward(Layer), dtype, 5, columns);
            let case = case.in_place("dx", "dy").set(|it| it.plan = Steps(2));
            table.add(Size::Small, "common/sums-first", case);
        }
    }
}

/// Backwards whose threads keep the sums of three or four spans, over several turns.
fn longer_sums(table: &mut Table) {
    let margin = table.margin_leaving(2);
    for dtype in [F16, Bf16] {
        let usual = |norm, columns| Case::usual(backward(norm), dtype, 53, columns);
        let cases = [
            (usual(Rms, 376), 3),
            (usual(Rms, 371), 3),
            (usual(Rms, 368).with(&["dsum"]), 3),
            (usual(Rms, ALIGNED), 4),
            (usual(Layer, 376), 3),
            (usual(Layer, 371), 3),
            (usual(Layer, 368).with(&["dsum"]), 3),
            (usual(Layer, 373).shifted("x", 3), 3),
        ];
        for (case, steps) in cases {
            let case = case.set(|it| (it.plan, it.options.sm_margin) = (KeptSums(steps), margin));
            table.add(Size::Small, "common/longer-sums", case);
        }
    }
}

/// One operand that is not aligned where the others are must keep a call from the entries in step.
fn out_of_step(table: &mut Table) {
    for dtype in [F16, Bf16] {
        for role in ["x", "weight"] {
            let shifted = |kind, columns| Case::usual(kind, dtype, 19, columns).shifted(role, 3);
            let (forward, backward) = (forward(Rms), backward(Rms));
            for (case, plan) in [
                (shifted(forward, RAGGED), Steps(2)),
                (shifted(backward, RAGGED), KeptSums(2)),
                (shifted(backward, 371), KeptSums(3)),
            ] {
                table.add(
                    Size::Small,
                    &format!("common/out-of-step-{role}"),
                    case.set(|it| it.plan = plan),
                );
            }
        }
    }
}

/// One turn of three blocks with four teams. The rows that they fetch ahead do not exist, but their
/// addresses must still be aligned.
fn rows_past_the_end(table: &mut Table) {
    let case = Case::usual(backward(Rms), Bf16, 11, RAGGED).set(|it| it.plan = KeptSums(2));
    table.add(Size::Small, "common/rows-past-the-end", case);
}

/// Enough blocks to give each rows of one alignment, over several turns. Rows of 488 and 1000
/// columns are aligned, but only every other one starts on a sector.
fn wide_grids(table: &mut Table) {
    let margin = table.margin_leaving(8);
    for norm in [Rms, Layer] {
        for (columns, plan) in [
            (492, Cluster(2)),
            (488, Cluster(2)),
            (996, KeptSums(2)),
            (1000, KeptSums(2)),
        ] {
            let case = Case::usual(backward(norm), Bf16, 70, columns)
                .set(|it| it.options.sm_margin = margin);
            for case in table.take_routes(&case, &[(Auto, plan)]) {
                table.add(Size::Small, "common/wide-grids", case);
            }
        }
    }
}
