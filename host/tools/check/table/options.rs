//! The launch options, and every type that an operand may have.

use crate::{
    DType::*,
    spec::{Case, FLOATS, Kind, Size, Table},
};

const ROWS: usize = 5;

pub fn add(table: &mut Table, kind: Kind) {
    one_operand_in_f32(table, kind);
    launch_options(table, kind);
}

fn one_operand_in_f32(table: &mut Table, kind: Kind) {
    for role in kind.may_be_f32() {
        table.add_across(
            &format!("option/f32-{role}"),
            &[F16, Bf16],
            &[272, 75],
            |dtype, columns| kind.mend(Case::full(kind, dtype, ROWS, columns).typed(role, F32)),
        );
    }
}

fn launch_options(table: &mut Table, kind: Kind) {
    let multiprocessors = table.device.info().multiprocessors;
    for (name, margin) in [("one", 1), ("all-but-one", multiprocessors - 1)] {
        for (columns, dtype) in [(272, Bf16), (75, F32), (70_000, F16)] {
            let rows = if columns < 1000 { 70 } else { 3 };
            let case = Case::usual(kind, dtype, rows, columns);
            for case in table.schedules(&case.set(|it| it.options.sm_margin = margin)) {
                table.add(Size::Medium, &format!("option/margin-{name}"), case);
            }
        }
    }

    // A ragged row has another alignment at another place, and few rows have plans of their own.
    let shapes = [
        (70, 24),
        (70, 75),
        (19, 1032),
        (19, 1031),
        (1100, 1027),
        (150, 8192),
        (9, 70_001),
    ];
    for (turn, (rows, columns)) in shapes.into_iter().enumerate() {
        let mut case =
            kind.row_by_row(Case::full(kind, FLOATS[turn % FLOATS.len()], rows, columns));
        case.options.batch_invariant = true;
        case.excerpts = vec![1..2, 3..8, rows - 1..rows];
        for case in table.schedules(&case) {
            table.add(Size::Medium, "option/batch-invariant", case);
        }
    }
}
