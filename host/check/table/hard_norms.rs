//! Inputs on which norms go wrong.

use super::Table;
use crate::{
    DType::{self, *},
    Norm::{self, *},
    Rounding,
    check::{Case, FLOATS, Kind, Layout, Role::*, Values},
};

/// Three rows, with a weight of 1 and no eps.
pub fn forward(norm: Norm, dtype: DType, columns: usize) -> Case {
    Case::new(Kind::Forward(norm), dtype, 3, columns)
        .holding(Weight, 1.0)
        .set(|case| case.eps = 0.0)
}

pub fn add(table: &mut Table) {
    addresses(table);
    statistics(table);
    roundings(table);
    no_rows(table);
    not_finite(table);
}

fn addresses(table: &mut Table) {
    let twos = |dtype, columns| {
        let case = forward(Rms, dtype, columns);
        case.holding(X, 2.0).giving(Y, 1.0)
    };
    table.add_across(
        "hard/strided-slices",
        &FLOATS,
        &[8, 75, 1032, 20_008],
        |dtype, columns| {
            let heads = Layout::default().slabs(2, 6 * columns as i64);
            let case = twos(dtype, columns).set(|case| case.rows = 4);
            case.laid_out(X, heads).laid_out(Y, heads)
        },
    );
    for role in [X, Weight, Y] {
        let group = format!("hard/unaligned-{role:?}");
        table.add_across(&group, &FLOATS, &[8, 75, 1032, 70_000], |dtype, columns| {
            twos(dtype, columns).shifted(role, 1)
        });
    }
}

fn statistics(table: &mut Table) {
    table.add_hard("padding-in-variance", 3, |dtype, columns| {
        forward(Layer, dtype, columns)
            .holding(X, [1.0, 2.0, 3.0])
            .giving(Y, [-1.224745, 0.0, 1.224745])
    });
    table.add_hard("cancellation", 2, |dtype, columns| {
        let large = match dtype {
            F32 => 8192.0,
            F16 => 1024.0,
            _ => 128.0,
        };
        forward(Layer, dtype, columns)
            .holding(X, [large, large + 1.0])
            .giving(Y, [-1.0, 1.0])
    });
    for norm in [Rms, Layer] {
        table.add_hard_for("squares-overflow", &[F16], 2, |dtype, columns| {
            forward(norm, dtype, columns)
                .holding(X, [300.0, -300.0])
                .giving(Y, [1.0, -1.0])
        });
    }
    // In a wide random row, an element that is dropped or counted twice would hardly show.
    for kind in Kind::ALL {
        table.add_across(
            "hard/heavy-ends",
            &FLOATS,
            &[1031, 50_257],
            |dtype, columns| {
                let ends = Values::new(move |_, at| match at == 0 || at == columns - 1 {
                    true => 20.0,
                    false => 0.001 * (at % 7) as f64,
                });
                Case::usual(kind, dtype, 3, columns).holding(kind.input_and_output().0, ends)
            },
        );
    }
}

fn roundings(table: &mut Table) {
    for (rounding, second) in [(Rounding::Single, 3.390625), (Rounding::Llama, 3.40625)] {
        let name = format!("rounding-{rounding:?}");
        table.add_hard_for(&name, &[Bf16], 2, |dtype, columns| {
            forward(Rms, dtype, columns)
                .set(|case| case.rounding = rounding)
                .holding(X, [3.0, 4.0])
                .holding(Weight, 3.0)
                .giving_exactly(Y, [2.546875, second])
        });
    }
    table.add_hard_for("residual-rounding", &[Bf16], 2, |dtype, columns| {
        forward(Rms, dtype, columns)
            .holding(X, [1.0, 3.0])
            .holding(Residual, [1.0 / 256.0, 0.0])
            .giving_exactly(Sum, [1.0, 3.0])
            .giving_exactly(Y, [0.447265625, 1.34375])
    });
}

fn no_rows(table: &mut Table) {
    let widths = [8, 75, 300_000];
    for norm in [Rms, Layer] {
        table.add_across("hard/no-rows", &FLOATS, &widths, |dtype, columns| {
            Case::full(Kind::Forward(norm), dtype, 0, columns)
        });
        table.add_across("hard/no-rows-fp8", &FLOATS, &widths, |dtype, columns| {
            Case::usual(Kind::Forward(norm), dtype, 0, columns)
                .quantized(E4M3)
                .laid_out(Transposed, Layout::rows(48))
                .holding(Amax, 3.0)
                .giving_exactly(Amax, 3.0)
        });
        table.add_across("hard/no-rows", &FLOATS, &widths, |dtype, columns| {
            Case::full(Kind::Backward(norm), dtype, 0, columns)
                .giving_exactly(Dweight, 0.0)
                .giving_exactly(Dbias, 0.0)
        });
    }
}

/// A row that is not finite spoils itself, and not its neighbours.
fn not_finite(table: &mut Table) {
    let in_second_row = |value: f64, columns: usize| {
        Values::new(move |row, at| match (row, at) == (1, columns - 1) {
            true => value,
            false => (at % 5) as f64 - 1.5,
        })
    };
    let widths = [8, 75, 1032];
    for kind in Kind::ALL {
        table.add_across("hard/nan-row", &FLOATS, &widths, |dtype, columns| {
            let input = kind.input_and_output().0;
            Case::usual(kind, dtype, 3, columns).holding(input, in_second_row(f64::NAN, columns))
        });
    }
    table.add_across("hard/infinite-row", &FLOATS, &widths, |dtype, columns| {
        forward(Rms, dtype, columns).holding(X, in_second_row(f64::INFINITY, columns))
    });
    for norm in [Rms, Layer] {
        table.add_across("hard/zero-by-zero", &FLOATS, &widths, |dtype, columns| {
            let case = forward(norm, dtype, columns);
            case.holding(X, 0.0).giving(Y, f64::NAN)
        });
    }
    table.add_across("hard/bad-row-index", &FLOATS, &widths, |dtype, columns| {
        Case::usual(Kind::Forward(Rms), dtype, 5, columns)
            .indexed(I64, 2)
            .holding(RowIndices, [[2.0], [1.0], [-1.0], [4_294_967_297.0], [0.0]])
    });
}
