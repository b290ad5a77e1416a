//! The heads, tables and layouts that models have.

use super::{KEYS, Rotation, with_heads, with_tables, without_keys, without_norm};
use crate::{
    DType::*,
    Rounding,
    spec::{Case, FLOATS, Kind, Size, Strides, Table},
};

/// Two samples of five tokens, each with three queries and two keys.
fn usual(kind: Kind, dtype: crate::DType, columns: usize) -> Case {
    with_heads(Case::usual(kind, dtype, 30, columns), 3, 2)
}

fn interleaved(case: Case) -> Case {
    Rotation::change(case, |it| it.interleaved = true)
}

pub fn add(table: &mut Table, kind: Kind) {
    table.add_common("rope-alone", |dtype, columns| {
        without_norm(Case::usual(kind, dtype, 3, columns))
    });
    let wide = without_norm(usual(kind, Bf16, 64)).typed("cos", F32);
    table.add(Size::Small, "common/wide-tables", wide.typed("sin", F32));
    let offset = Rotation::change(usual(kind, Bf16, 64), |it| it.offset = 1.0);
    table.add(Size::Small, "common/offset", offset);
    table.add_common("rope-interleaved", |dtype, columns| {
        interleaved(Case::usual(kind, dtype, 3, columns))
    });
    table.add_common("rope-alone-interleaved", |dtype, columns| {
        interleaved(Case::new(kind, dtype, 3, columns))
    });

    // Heads whose turning part is whole spans or not, with an odd or an even number of others.
    for (columns, width) in [
        (64, 64),
        (96, 96),
        (80, 32),
        (72, 16),
        (256, 64),
        (80, 20),
        (35, 18),
        (16, 0),
    ] {
        let group = format!("option/turning-{width}");
        let make = |dtype, columns| with_tables(usual(kind, dtype, columns), 5, width);
        table.add_across(&group, &FLOATS, &[columns], make);
        table.add_across(
            &format!("{group}-interleaved"),
            &FLOATS,
            &[columns],
            |dtype, columns| interleaved(make(dtype, columns)),
        );
    }
    table.add_option(kind, "no-keys", without_keys);
    table.add_option(kind, "llama", |case| {
        Rotation::change(case, |it| (it.offset, it.rounding) = (1.0, Rounding::Llama))
    });
    table.add_aligned_and_ragged("hard/no-tokens", |dtype, columns| {
        Case::usual(kind, dtype, 0, columns)
    });
    // The inputs are head by head in memory, and the outputs token by token.
    table.add_aligned_and_ragged("layout/head-major", |dtype, columns| {
        let case = usual(kind, dtype, columns);
        let inputs = case
            .matrices()
            .into_iter()
            .filter(|it| case.declaration(it).1.may_be_nested && !case.is_output(it));
        inputs.fold(case.clone(), |case, role| {
            let (heads, n) = (if KEYS.contains(&role) { 2 } else { 3 }, columns as i64);
            case.laid_out(
                role,
                Strides::rows(5 * n)
                    .slabs(heads, n)
                    .batches(2, 5 * n * heads as i64),
            )
        })
    });
    for (tokens, columns) in [(97, 32), (2051, 128)] {
        let case = with_heads(Case::usual(kind, Bf16, 8 * tokens, columns), 8, 2);
        table.add(
            Size::Medium,
            "shape/many-tokens",
            without_norm(case.clone()),
        );
        table.add(Size::Medium, "shape/many-tokens-normed", case);
    }
    if !Case::new(kind, F32, 1, 1).has("dq") {
        table.add_across("hard/partial-rotation", &FLOATS, &[4], |dtype, columns| {
            with_tables(Case::new(kind, dtype, 3, columns), 1, 2)
                .holding("q", [1.0, 2.0, 3.0, f64::INFINITY])
                .holding("cos", 0.0)
                .holding("sin", 1.0)
                .giving_exactly("q_out", [-2.0, 1.0, 3.0, f64::INFINITY])
        });
    }
}
