//! Inputs on which norms go wrong.

use crate::{
    DType::{self, *},
    Norm::{self, *},
    Rounding,
    ops::norm::spec::{backward, forward, forward::indexed, fp8::Quantizing},
    raw::NormForward,
    spec::{Case, FLOATS, Strides, Table, Values},
};

/// Three rows, with a weight of 1 and no eps.
pub fn unit(norm: Norm, dtype: DType, columns: usize) -> Case {
    Case::new(forward(norm), dtype, 3, columns)
        .holding("weight", 1.0)
        .setting(|it: &mut NormForward| it.eps = 0.0)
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
        let case = unit(Rms, dtype, columns);
        case.holding("x", 2.0).giving("y", 1.0)
    };
    table.add_across(
        "hard/strided-slices",
        &FLOATS,
        &[8, 75, 1032, 20_008],
        |dtype, columns| {
            let heads = Strides::default().slabs(2, 6 * columns as i64);
            let case = twos(dtype, columns).set(|case| case.rows = 4);
            case.laid_out("x", heads).laid_out("y", heads)
        },
    );
    for role in ["x", "weight", "y"] {
        let group = format!("hard/unaligned-{role}");
        table.add_across(&group, &FLOATS, &[8, 75, 1032, 70_000], |dtype, columns| {
            twos(dtype, columns).shifted(role, 1)
        });
    }
}

fn statistics(table: &mut Table) {
    table.add_hard("padding-in-variance", 3, |dtype, columns| {
        unit(Layer, dtype, columns)
            .holding("x", [1.0, 2.0, 3.0])
            .giving("y", [-1.224745, 0.0, 1.224745])
    });
    table.add_hard("cancellation", 2, |dtype, columns| {
        let large = match dtype {
            F32 => 8192.0,
            F16 => 1024.0,
            _ => 128.0,
        };
        unit(Layer, dtype, columns)
            .holding("x", [large, large + 1.0])
            .giving("y", [-1.0, 1.0])
    });
    for norm in [Rms, Layer] {
        table.add_hard_for("squares-overflow", &[F16], 2, |dtype, columns| {
            unit(norm, dtype, columns)
                .holding("x", [300.0, -300.0])
                .giving("y", [1.0, -1.0])
        });
    }
}

fn roundings(table: &mut Table) {
    for (rounding, second) in [(Rounding::Single, 3.390625), (Rounding::Llama, 3.40625)] {
        let name = format!("rounding-{rounding:?}");
        table.add_hard_for(&name, &[Bf16], 2, |dtype, columns| {
            unit(Rms, dtype, columns)
                .setting(|it: &mut NormForward| it.rounding = rounding)
                .holding("x", [3.0, 4.0])
                .holding("weight", 3.0)
                .giving_exactly("y", [2.546875, second])
        });
    }
    table.add_hard_for("residual-rounding", &[Bf16], 2, |dtype, columns| {
        unit(Rms, dtype, columns)
            .holding("x", [1.0, 3.0])
            .holding("residual", [1.0 / 256.0, 0.0])
            .giving_exactly("sum", [1.0, 3.0])
            .giving_exactly("y", [0.447265625, 1.34375])
    });
}

fn no_rows(table: &mut Table) {
    let widths = [8, 75, 300_000];
    for norm in [Rms, Layer] {
        table.add_across("hard/no-rows", &FLOATS, &widths, |dtype, columns| {
            Case::full(forward(norm), dtype, 0, columns)
        });
        table.add_across("hard/no-rows-fp8", &FLOATS, &widths, |dtype, columns| {
            Case::usual(forward(norm), dtype, 0, columns)
                .quantized(E4M3)
                .laid_out("transposed", Strides::rows(48))
                .holding("amax", 3.0)
                .giving_exactly("amax", 3.0)
        });
        table.add_across("hard/no-rows", &FLOATS, &widths, |dtype, columns| {
            Case::full(backward(norm), dtype, 0, columns)
                .giving_exactly("dweight", 0.0)
                .giving_exactly("dbias", 0.0)
        });
    }
}

/// A row that is not finite spoils itself, and not its neighbours.
fn not_finite(table: &mut Table) {
    let widths = [8, 75, 1032];
    table.add_across("hard/infinite-row", &FLOATS, &widths, |dtype, columns| {
        unit(Rms, dtype, columns).holding("x", Values::ending_second_row(f64::INFINITY, columns))
    });
    for norm in [Rms, Layer] {
        table.add_across("hard/zero-by-zero", &FLOATS, &widths, |dtype, columns| {
            let case = unit(norm, dtype, columns);
            case.holding("x", 0.0).giving("y", f64::NAN)
        });
    }
    table.add_across("hard/bad-row-index", &FLOATS, &widths, |dtype, columns| {
        indexed(Case::usual(forward(Rms), dtype, 5, columns), I64, 2).holding(
            "row_indices",
            [[2.0], [1.0], [-1.0], [4_294_967_297.0], [0.0]],
        )
    });
}
