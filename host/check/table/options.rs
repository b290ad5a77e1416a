//! Every option, and every type that an operand may have.

use super::{Size, Table};
use crate::{
    DType::*,
    Norm, Reduction, Rounding,
    check::{Case, FLOATS, Kind, Role, Role::*},
};

const ROWS: usize = 5;

/// A name, and what it does to the usual call.
type Variant = (&'static str, fn(Case) -> Case);

const OF_NORMS: &[Variant] = &[
    ("weight-offset", |case| {
        case.set(|it| it.weight_offset = 1.0)
    }),
    ("llama", |case| case.set(|it| it.rounding = Rounding::Llama)),
    ("large-eps", |case| case.set(|it| it.eps = 0.5)),
];

const OF_FORWARDS: &[Variant] = &[
    ("residual-alone", |case| case.with(&[Residual])),
    ("f32-residual-alone", |case| case.typed(Residual, F32)),
    ("f32-stream", |case| {
        case.typed(Residual, F32).typed(Sum, F32)
    }),
    ("e5m2", |case| case.quantized(E5M2).with(&[Transposed])),
    ("fp8-scale-alone", |case| case.typed(Y, E4M3).with(&[Scale])),
    ("fp8-by-row", |case| {
        case.quantized_by_row(E4M3).with(&[Amax, Transposed])
    }),
    ("fp8-residual", |case| {
        case.quantized(E4M3).with(&[Residual, Sum])
    }),
    ("fp8-llama", |case| {
        case.quantized(E4M3).set(|it| it.rounding = Rounding::Llama)
    }),
    ("i32-indices", |case| case.indexed(I32, 3)),
    ("i64-indices", |case| {
        case.indexed(I64, 9).with(&[Residual, Sum])
    }),
];

const OF_BACKWARDS: &[Variant] = &[
    ("f32-parameters", |case| {
        case.typed(Weight, F32)
            .typed(Dweight, F32)
            .typed(Dbias, F32)
    }),
    ("f32-stream", |case| {
        case.typed(X, F32).typed(Dsum, F32).typed(Dx, F32)
    }),
];

const OF_LOSSES: &[Variant] = &[
    ("i32-targets", |case| case.typed(Targets, I32)),
    ("row-upstream", |case| {
        case.with(&[Upstream]).set(|it| it.upstream_per_row = true)
    }),
    ("all-smoothing", |case| {
        case.set(|it| it.loss.label_smoothing = 1.0)
    }),
];

pub fn add(table: &mut Table) {
    for kind in Kind::ALL {
        let variants = match kind {
            Kind::Forward(_) => [OF_NORMS, OF_FORWARDS].concat(),
            Kind::Backward(_) => [OF_NORMS, OF_BACKWARDS].concat(),
            Kind::CrossEntropy | Kind::CrossEntropyBackward => OF_LOSSES.to_vec(),
        };
        for (name, change) in variants {
            table.add_aligned_and_ragged(&format!("option/{name}"), |dtype, columns| {
                change(Case::usual(kind, dtype, ROWS, columns))
            });
        }
        one_operand_in_f32(table, kind);
        launch_options(table, kind);
    }
    without_a_weight(table);
    every_loss(table);
}

fn one_operand_in_f32(table: &mut Table, kind: Kind) {
    for &role in kind.may_be_f32() {
        table.add_across(
            &format!("option/f32-{role:?}"),
            &[F16, Bf16],
            &[272, 75],
            |dtype, columns| Case::full(kind, dtype, ROWS, columns).typed(role, F32),
        );
    }
}

fn without_a_weight(table: &mut Table) {
    for norm in [Norm::Rms, Norm::Layer] {
        let alone: [(Kind, Role); 3] = [
            (Kind::Forward(norm), Bias),
            (Kind::Backward(norm), Dbias),
            (Kind::Backward(norm), Dsum),
        ];
        for (kind, role) in alone {
            table.add_aligned_and_ragged(&format!("option/{role:?}-alone"), |dtype, columns| {
                let case = Case::new(kind, dtype, ROWS, columns).with(&[role]);
                case.set(|it| it.weight_offset = 1.0)
            });
        }
    }
}

/// Every combination of the loss's terms, with every reduction.
fn every_loss(table: &mut Table) {
    for kind in [Kind::CrossEntropy, Kind::CrossEntropyBackward] {
        for reduction in [Reduction::None, Reduction::Sum, Reduction::Mean] {
            for terms in 0..16 {
                let has = |term: u32| terms >> term & 1 == 1;
                let group = format!("option/{reduction:?}-terms-{terms:04b}");
                table.add_across(
                    &group,
                    &FLOATS,
                    &[[272, 75][terms % 3 % 2]],
                    |dtype, columns| {
                        let mut case = Case::usual(kind, dtype, ROWS, columns);
                        case.loss.reduction = reduction;
                        case.loss.label_smoothing = if has(0) { 0.1 } else { 0.0 };
                        case.loss.z_loss = if has(1) { 0.01 } else { 0.0 };
                        case.loss.softcap = has(2).then_some(5.0);
                        case.with(if has(3) { &[ClassWeights] } else { &[] })
                    },
                );
            }
        }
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
        let mut case = Case::full(kind, FLOATS[turn % FLOATS.len()], rows, columns);
        case.options.batch_invariant = true;
        case.loss.reduction = Reduction::None;
        case.excerpts = vec![1..2, 3..8, rows - 1..rows];
        for case in table.schedules(&case) {
            table.add(Size::Medium, "option/batch-invariant", case);
        }
    }
}
