//! The cases of a product whose operands come in parts, or that has an adapter or a residual.

use super::{
    FORWARD, INPUT_GRADIENT, Layout, Linear, WEIGHT_GRADIENT, WEIGHTS, XS, YS,
    cases::{LAYOUTS, push},
    product,
};
use crate::{
    DType::{Bf16, F16, F32},
    ops::linear::stored,
    spec::{Case, Role, Size, Table},
};

/// Cuts an operand along `axis`, into parts of which all but the last have these lengths.
pub fn in_parts(mut case: Case, roles: [Role; 3], axis: usize, lengths: &[usize]) -> Case {
    let whole = case.shape(roles[0]);
    let mut size = [whole.rows, whole.columns];
    let last = size[axis] - lengths.iter().sum::<usize>();
    for (role, &length) in roles.into_iter().zip(lengths.iter().chain([&last])) {
        size[axis] = length;
        case = case.sized(role, size[0], size[1]).typed(role, whole.dtype);
    }
    case
}

/// One of the three products of linears that share an input, whose outputs have these widths and a last.
fn joined(case: Case, layout: Layout, widths: &[usize]) -> Case {
    let cuts = match layout {
        FORWARD => [(WEIGHTS, 0), (YS, 1)],
        INPUT_GRADIENT => [(XS, 1), (WEIGHTS, 0)],
        _ => [(XS, 1), (YS, 0)],
    };
    (cuts.into_iter()).fold(case, |case, (roles, axis)| {
        in_parts(case, roles, axis, widths)
    })
}

fn adapted(case: Case, rank: usize) -> Case {
    let it = *case.settings::<Linear>();
    let x = stored([case.rows, rank], it.transposed_x);
    let weight = stored([case.columns, rank], it.transposed_weight);
    (case.sized("low_x", x[0], x[1])).sized("low_weight", weight[0], weight[1])
}

/// Adds the case with its first plan that cuts K, or that keeps it whole. `Large` has all the others.
fn push_plans(table: &mut Table, level: Size, group: &str, case: &Case, is_cut: bool) {
    let plans = table.with_each_plan(case).into_iter();
    let plans = Vec::from_iter(plans.filter(|(_, plan)| plan.second_pass == is_cut));
    assert!(!plans.is_empty(), "{group} has no such plan");
    for (place, (case, _)) in plans.into_iter().enumerate() {
        push(
            table,
            if place == 0 { level } else { Size::Large },
            group,
            case,
        );
    }
}

pub fn add(table: &mut Table) {
    for (dtype, result) in [(Bf16, Bf16), (F16, F32)] {
        let make = |depth| {
            let case = product(dtype, [21, 72, depth], FORWARD).with(&["bias"]);
            case.typed("y", result).typed("residual", result)
        };
        push_plans(table, Size::Small, "residual", &make(72), false);
        push_plans(table, Size::Medium, "residual", &make(520), true);
    }
    let case = in_parts(product(Bf16, [21, 136, 8], FORWARD), YS, 1, &[64]);
    push(table, Size::Medium, "joined-result", case);
    let case = joined(
        product(Bf16, [72, 8, 0], WEIGHT_GRADIENT),
        WEIGHT_GRADIENT,
        &[64],
    );
    push(table, Size::Medium, "joined-without-tokens", case);
    push(
        table,
        Size::Medium,
        "adapter-without-rank",
        adapted(product(Bf16, [8; 3], FORWARD), 0),
    );
    if !table.device.info().has_wgmma() {
        return;
    }

    for (layout, size, long) in [
        (FORWARD, [24, 216, 72], [24, 216, 520]),
        (INPUT_GRADIENT, [24, 72, 216], [24, 72, 536]),
        (WEIGHT_GRADIENT, [216, 24, 72], [216, 24, 520]),
    ] {
        let make = |size| product(Bf16, size, layout).with(&["bias"]);
        let case = joined(make(size), layout, &[128, 64]);
        push_plans(table, Size::Small, "joined", &case, false);
        let case = joined(adapted(make(long), 8), layout, &[128, 64]);
        push_plans(table, Size::Medium, "joined-in-parts", &case, true);
        let case = joined(make([840, 712, 776]).typed("y", F32), layout, &[448]);
        let case = case.set(|it| it.options.sm_margin = table.margin_leaving(4));
        push_plans(table, Size::Large, "joined-many-turns", &case, false);
    }
    for (layout, dtype) in LAYOUTS.into_iter().zip([Bf16, F16, F16, Bf16]) {
        let case = adapted(product(dtype, [24, 40, 72], layout), 72);
        push_plans(table, Size::Small, "adapter", &case, false);
    }
}
