//! The norms' own cases: the calls that models make, and every option.

mod fp8;
mod hard;
mod plans;

use super::{backward, forward, forward::indexed, fp8::Quantizing, weighting};
use crate::{
    DType::*,
    Norm, Rounding,
    raw::NormForward,
    spec::{Case, FLOATS, Kind, Role, Strides, Table},
};

/// A name, and what it does to the usual call.
type Variant = (&'static str, fn(Case) -> Case);

const OPTIONS_OF_BOTH: &[Variant] = &[
    ("weight-offset", |case| {
        weighting(case, 1.0, Rounding::Single)
    }),
    ("llama", |case| weighting(case, 0.0, Rounding::Llama)),
];

const COMMON_FORWARDS: &[Variant] = &[
    ("f32-weight", |case| case.typed("weight", F32)),
    ("f32-parameters", |case| {
        case.typed("weight", F32).typed("bias", F32)
    }),
    ("residual", |case| case.with(&["residual", "sum"])),
    ("autocast", |case| {
        let case = case.typed("weight", F32);
        case.typed("residual", F32).typed("sum", F32)
    }),
    ("fp8-by-row", |case| case.quantized_by_row(E4M3)),
    ("fp8-by-row-residual", |case| {
        case.with(&["residual", "sum"]).quantized_by_row(E4M3)
    }),
    ("fp8-to-ragged", |case| {
        case.quantized(E4M3).with(&["transposed"])
    }),
    ("heads", |case| {
        let heads = Strides::default().slabs(2, 6 * case.columns as i64);
        case.set(|it| it.rows = 6).laid_out("x", heads)
    }),
    ("bias", |case| case.with(&["bias"])),
    // The transposed rows are aligned only if they have 16 elements.
    ("fp8", |case| {
        case.quantized(E4M3)
            .with(&["transposed"])
            .set(|it| it.rows = 16)
    }),
    ("full", |case| {
        case.with(&["bias", "residual", "sum"])
            .quantized_by_row(E5M2)
    }),
];

const OPTIONS_OF_FORWARDS: &[Variant] = &[
    ("large-eps", |case| {
        case.setting(|it: &mut NormForward| it.eps = 0.5)
    }),
    ("residual-alone", |case| case.with(&["residual"])),
    ("f32-residual-alone", |case| case.typed("residual", F32)),
    ("f32-stream", |case| {
        case.typed("residual", F32).typed("sum", F32)
    }),
    ("e5m2", |case| case.quantized(E5M2).with(&["transposed"])),
    ("fp8-scale-alone", |case| {
        case.typed("y", E4M3).with(&["scale"])
    }),
    ("fp8-by-row", |case| {
        case.quantized_by_row(E4M3).with(&["amax", "transposed"])
    }),
    ("fp8-residual", |case| {
        case.quantized(E4M3).with(&["residual", "sum"])
    }),
    ("fp8-llama", |case| {
        weighting(case.quantized(E4M3), 0.0, Rounding::Llama)
    }),
    ("i32-indices", |case| indexed(case, I32, 3)),
    ("i64-indices", |case| {
        indexed(case, I64, 9).with(&["residual", "sum"])
    }),
];

const COMMON_BACKWARDS: &[Variant] = &[
    ("dsum", |case| case.with(&["dsum"])),
    ("wide", |case| case.typed("x", F32)),
    ("full", |case| case.with(&["dsum", "dbias"]).typed("x", F32)),
];

const OPTIONS_OF_BACKWARDS: &[Variant] = &[
    ("small-values", |case| {
        case.holding("x", [0.001, -0.002, 0.004])
    }),
    ("f32-parameters", |case| {
        case.typed("weight", F32)
            .typed("dweight", F32)
            .typed("dbias", F32)
    }),
    ("f32-stream", |case| {
        case.typed("x", F32).typed("dsum", F32).typed("dx", F32)
    }),
];

pub fn of_forward(table: &mut Table, norm: Norm) {
    let kind = forward(norm);
    variants(table, kind, COMMON_FORWARDS, OPTIONS_OF_FORWARDS);
    without_a_weight(table, kind, "bias");
    table.add_aligned_and_ragged("layout/both-in-place", |dtype, columns| {
        let usual = Case::usual(kind, dtype, 6, columns);
        usual.in_place("y", "x").in_place("sum", "residual")
    });
    // These groups pick their own kinds, so they are added once.
    if norm == Norm::Rms {
        hard::add(table);
        fp8::add(table);
        plans::add(table);
        table.add_across(
            "layout/indexed-columns",
            &FLOATS,
            &[75, 40_000],
            |dtype, columns| {
                indexed(Case::usual(kind, dtype, 6, columns), I32, 4)
                    .laid_out("x", Strides::rows(1).columns(4))
            },
        );
    }
}

pub fn of_backward(table: &mut Table, norm: Norm) {
    let kind = backward(norm);
    variants(table, kind, COMMON_BACKWARDS, OPTIONS_OF_BACKWARDS);
    without_a_weight(table, kind, "dbias");
    without_a_weight(table, kind, "dsum");
}

fn variants(table: &mut Table, kind: Kind, common: &[Variant], options: &[Variant]) {
    for (name, change) in common {
        table.add_common(name, |dtype, columns| {
            change(Case::usual(kind, dtype, 5, columns))
        });
    }
    for (name, change) in [OPTIONS_OF_BOTH, options].concat() {
        table.add_option(kind, name, change);
    }
}

fn without_a_weight(table: &mut Table, kind: Kind, role: Role) {
    table.add_aligned_and_ragged(&format!("option/{role}-alone"), |dtype, columns| {
        let case = Case::new(kind, dtype, 5, columns).with(&[role]);
        weighting(case, 1.0, Rounding::Single)
    });
}
