//! The cases of a product in FP8 and of its casts.

use super::{Blocks, CastFp8, Fp8, GluBackwardFp8, LinearFp8, Rows, XS, YS};
use crate::{
    DType::{self, Bf16, F16, F32},
    ops::{glu::spec::ACTIVATIONS, linear::spec::in_parts},
    spec::{Case, Size::*, Strides, Table, Values},
};

pub fn add(table: &mut Table, kind: &'static Fp8) {
    match kind {
        Fp8::Product => products(table),
        Fp8::Cast => casts(table),
        Fp8::GluBackward => gradients(table),
    }
}

fn product(dtype: DType, [m, n, k]: [usize; 3]) -> Case {
    Case::new(&Fp8::Product, dtype, m, n).sized("x", m, k)
}

fn strided(case: Case) -> Case {
    let padded = |case: Case, role| case.laid_out(role, Strides::rows(304));
    case.matrices().into_iter().fold(case, padded)
}

fn products(table: &mut Table) {
    let adapted = |case: Case| case.with(&["bias", "low_x", "low_weight"]);
    for (dtype, result) in [(Bf16, Bf16), (Bf16, F32), (F16, F16), (F16, F32)] {
        let case = adapted(product(dtype, [21, 136, 144])).typed("y", result);
        table.add(Small, &format!("fp8/adapter-to-{result}"), case);
    }
    for size in [[0, 8, 16], [8, 0, 16], [9, 16, 0], [1, 1, 16]] {
        let case = product(Bf16, size).with(&["bias"]);
        table.add(Medium, &format!("fp8/edges/k{}", size[2]), case);
    }
    table.add(Medium, "fp8/strided", strided(product(Bf16, [21, 72, 144])));
    for joined_down in [false, true] {
        let size = if joined_down {
            [216, 24, 16]
        } else {
            [24, 216, 16]
        };
        let case = product(Bf16, size).setting(|it: &mut LinearFp8| it.joined_down = joined_down);
        let case = in_parts(case, YS, usize::from(!joined_down), &[128, 64]);
        table.add(Medium, "fp8/joined", case);
    }

    // The only cluster goes round its ring, and meets both pairs of a line of the weight's scales.
    let mut crowded = product(Bf16, [136, 520, 144]);
    crowded.options.sm_margin = table.margin_leaving(2);
    table.add(Small, "fp8/many-turns", crowded);
    for (case, plan) in table.with_each_plan(&adapted(product(Bf16, [24, 40, 1168]))) {
        let is_medium = plan.second_pass && plan.cluster == 1;
        table.add(if is_medium { Medium } else { Large }, "fp8/long", case);
    }
    let mut case = product(Bf16, [1400, 1096, 912]);
    case.options.sm_margin = table.margin_leaving(6);
    for (case, _) in table.with_each_plan(&case) {
        table.add(Large, "fp8/plans", case);
    }

    // In the tensor cores' own sums, 2^14 would swallow every later 1.
    let first_large = Values::new(|_, at| match at {
        0 => 128.0,
        1..128 => 0.0,
        _ => 1.0,
    });
    let scale = |each: fn(usize) -> usize| Values::new(move |_, at| (1 << each(at)) as f64);
    let case = (product(Bf16, [16, 264, 384]).typed("y", F32))
        .holding("x", first_large.clone())
        .holding("weight", first_large)
        .holding("x_scales", scale(|row| row % 16))
        .holding("weight_scales", scale(|block| block))
        .giving_exactly(
            "y",
            Values::new(|row, at| 16640.0 * (1 << (row + at / 128)) as f64),
        );
    table.add(Medium, "fp8/promoted", case);
}

fn casts(table: &mut Table) {
    let cast = |dtype, [m, n]: [usize; 2], scalings: [_; 2]| {
        Case::usual(&Fp8::Cast, dtype, m, n)
            .setting(|it: &mut CastFp8| [it.scaling, it.transposed_scaling] = scalings)
    };
    for (dtype, scalings) in [(Bf16, [Rows, Blocks]), (F16, [Blocks, Rows])] {
        table.add(Small, "fp8/cast", cast(dtype, [133, 136], scalings));
        table.add(Large, "fp8/cast", cast(dtype, [1999, 1160], scalings));
    }
    for size in [[0, 8], [8, 0], [1, 8]] {
        table.add(Medium, "fp8/edges", cast(Bf16, size, [Rows, Blocks]));
    }
    let case = cast(Bf16, [21, 72], [Rows; 2]);
    table.add(Medium, "fp8/strided", strided(case.clone()));
    for [values, scales] in [["y", "scales"], ["transposed", "transposed_scales"]] {
        let case = case.clone().without(values).without(scales);
        table.add(Medium, &format!("fp8/without-{values}"), case);
    }
    for joined_down in [false, true] {
        let size = if joined_down { [216, 24] } else { [24, 216] };
        let case = cast(Bf16, size, [Blocks, Rows])
            .setting(|it: &mut CastFp8| it.joined_down = joined_down);
        table.add(
            Medium,
            "fp8/joined",
            in_parts(case, XS, usize::from(!joined_down), &[64, 128]),
        );
    }
    let case = in_parts(cast(Bf16, [9, 64], [Rows; 2]), XS, 1, &[64]);
    table.add(
        Medium,
        "fp8/empty-part",
        case.laid_out("second_x", Strides::rows(1)),
    );
    for (place, activation) in ACTIVATIONS.into_iter().enumerate() {
        let dtype = [Bf16, F16][place % 2];
        let case = cast(dtype, [21, 136], [Rows, Blocks]).with(&["up"]);
        let case = case.setting(|it: &mut CastFp8| it.activation = activation);
        table.add(Small, &format!("fp8/gated-{place}"), case);
    }

    let tiny = 1.5 * (-100.0_f64).exp2();
    for (name, x, y, scale) in [
        ("zeros", [0.0; 2], [0.0; 2], (-126.0_f64).exp2()),
        ("tiny", [tiny, -tiny / 4.0], [384.0, -96.0], tiny / 384.0),
        ("largest", [448.0, 1.0], [448.0, 1.0], 1.0),
        ("beyond-largest", [450.0, 1.0], [224.0, 0.5], 2.0),
        ("nan", [f64::NAN, 1.0], [f64::NAN, 256.0], 1.0 / 256.0),
        ("inf", [f64::INFINITY; 2], [f64::NAN; 2], f64::INFINITY),
    ] {
        let case = (cast(Bf16, [128, 16], [Rows, Blocks]).holding("x", x))
            .giving_exactly("y", y)
            .giving_exactly("scales", scale);
        table.add(Medium, &format!("fp8/{name}"), case);
    }
}

fn gradients(table: &mut Table) {
    let usual = |dtype, rows, columns| Case::usual(&Fp8::GluBackward, dtype, rows, columns);
    for (place, activation) in ACTIVATIONS.into_iter().enumerate() {
        let dtype = [Bf16, F16][place % 2];
        let case =
            usual(dtype, 21, 128).setting(|it: &mut GluBackwardFp8| it.activation = activation);
        table.add(Small, &format!("fp8/gated-{place}"), case);
    }
    table.add(
        Medium,
        "fp8/in-place",
        usual(Bf16, 133, 256).in_place("dgate", "dy"),
    );
    table.add(Medium, "fp8/strided", strided(usual(Bf16, 9, 128)));
    table.add(
        Medium,
        "fp8/bare",
        Case::new(&Fp8::GluBackward, Bf16, 9, 128),
    );
    table.add(Medium, "fp8/edges", usual(Bf16, 0, 128));
}
