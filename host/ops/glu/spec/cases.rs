//! The layouts that models give a gate and `up`, and inputs on which they go wrong.

use super::{ACTIVATIONS, activated};
use crate::{
    Activation::*,
    DType::*,
    ops::norm::spec::fp8::{Quantizing, add_block_cases},
    raw::Glu,
    spec::{Case, Kind, Strides, Table},
};

pub fn add(table: &mut Table, kind: Kind) {
    let is_backward = Case::new(kind, F32, 1, 1).has("dy");
    let pairs: &[_] = match is_backward {
        true => &[("gate", "up"), ("dgate", "dup")],
        false => &[("gate", "up")],
    };
    let packed = |case: Case, pairs: &[_], column_stride: i64, distance| {
        let strides = Strides::rows(2 * case.columns as i64).columns(column_stride);
        pairs.iter().fold(case, |case, &(gate, up)| {
            case.laid_out(gate, strides).beside(up, gate, distance)
        })
    };
    table.add_common("alternating", |dtype, columns| {
        packed(Case::full(kind, dtype, 5, columns), pairs, 2, 1)
    });
    table.add_option(kind, "halves", |case| {
        packed(case.clone(), pairs, 1, case.columns)
    });
    table.add_option(kind, "last-pair-alternating", |case| {
        packed(case, &pairs[pairs.len() - 1..], 2, 1)
    });

    for (place, activation) in ACTIVATIONS.into_iter().enumerate() {
        table.add_option(kind, &format!("activation-{place}"), |case| {
            activated(case, activation)
        });
        let far = [-6e4, -200.0, -88.0, -12.0, -1.5, 0.0, 1.5, 12.0, 200.0, 6e4];
        table.add_option(kind, &format!("tails-{place}"), |case| {
            activated(case, activation)
                .holding("gate", far)
                .holding("up", [1.5, -1.5, 0.5])
        });
    }
    if is_backward {
        return table.add_hard("gate-of-zero", 1, |dtype, columns| {
            Case::full(kind, dtype, 2, columns)
                .holding("gate", 0.0)
                .holding("up", [[2.0], [6.0]])
                .holding("dy", 1.0)
                .giving_exactly("dgate", [[1.0], [3.0]])
                .giving_exactly("dup", 0.0)
        });
    }
    for (name, activation, y) in [
        ("erf", Gelu, -0.004_049_694),
        ("tanh", GeluTanh, -0.003_637_392),
    ] {
        table.add_option(kind, &format!("which-gelu-{name}"), |case| {
            activated(case, activation)
                .holding("gate", -3.0)
                .holding("up", 1.0)
                .giving("y", y)
        });
    }
    add_block_cases(table, "glu", |dtype, rows, columns| {
        Case::new(kind, dtype, rows, columns).quantized_by_block(E4M3)
    });
    add_block_cases(table, "glu-power-of-two", |dtype, rows, columns| {
        let case = Case::new(kind, dtype, rows, columns).quantized_by_block(E5M2);
        case.setting(|it: &mut Glu| it.power_of_two = true)
    });
}
