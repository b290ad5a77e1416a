//! The cases of a layer of experts.

use super::{Experts, ExpertsBackward, Pass};
use crate::{
    Activation::{self, Clamped, Silu},
    DType::{self, Bf16, F16, F32, I32},
    ExpertLayout,
    ops::{glu::spec::ACTIVATIONS, linear::stored},
    spec::{Case, Size::*, Spec, Strides, Table, Values},
};

impl Pass {
    /// T tokens that make K choices, of width H, with I gates and every operand.
    fn case(
        &'static self,
        dtype: DType,
        (layout, activation): (ExpertLayout, Activation),
        [tokens, choices, width, gates]: [usize; 4],
    ) -> Case {
        let case = Case::full(self, dtype, tokens, width);
        let case = match self {
            Self::Forward => {
                case.setting(|it: &mut Experts| (it.layout, it.activation) = (layout, activation))
            }
            Self::Backward => case.setting(|it: &mut ExpertsBackward| {
                (it.layout, it.activation) = (layout, activation)
            }),
        };
        let [rows, columns] = stored([width, gates], layout.transposed);
        (case.sized("weights", tokens, choices)).sized("down", layout.experts * rows, columns)
    }
}

fn usual(experts: usize) -> (ExpertLayout, Activation) {
    (ExpertLayout::new(experts), Silu)
}

fn in_fp8(experts: usize) -> (ExpertLayout, Activation) {
    let (layout, activation) = usual(experts);
    (
        ExpertLayout {
            fp8: true,
            ..layout
        },
        activation,
    )
}

fn without(case: Case, roles: &[&'static str]) -> Case {
    roles.iter().fold(case, |case, role| case.without(role))
}

pub fn add(table: &mut Table, pass: &'static Pass) {
    layouts(table, pass);
    loads(table, pass);
    stated(table, pass);
}

fn layouts(table: &mut Table, pass: &'static Pass) {
    for (place, activation) in ACTIVATIONS.into_iter().enumerate() {
        let (transposed, interleaved) = (place & 1 != 0, place & 2 != 0);
        let settings = |experts, fp8| {
            (
                ExpertLayout {
                    experts,
                    transposed,
                    interleaved,
                    fp8,
                },
                activation,
            )
        };
        let dtype = if transposed == interleaved { Bf16 } else { F16 };
        let group = format!("experts/transposed-{transposed}/interleaved-{interleaved}");
        table.add(
            Small,
            &group,
            pass.case(dtype, settings(2, false), [9, 2, 72, 72]),
        );
        let case = pass.case(dtype, settings(2, true), [9, 2, 24, 40]);
        let level = if place == 3 { Small } else { Medium };
        table.add(
            if place % 3 == 0 { level } else { Large },
            &format!("{group}/fp8"),
            case,
        );
        for fp8 in [false, true] {
            let mut case = pass.case(dtype, settings(9, fp8), [700, 3, 520, 200]);
            case.options.sm_margin = table.margin_leaving(6);
            table.add(Large, &format!("{group}/fp8-{fp8}"), case);
        }
    }

    let case = pass.case(Bf16, usual(2), [5, 2, 16, 8]);
    let mut wide = case.clone().typed("indices", I32).shifted("workspace", 1);
    for role in wide.kind.may_be_f32() {
        wide = wide.typed(role, F32);
    }
    let padded = |case: Case, role| case.laid_out(role, Strides::rows(40));
    table.add(
        Medium,
        "experts/strided-f32",
        wide.matrices().into_iter().fold(wide, padded),
    );
    let bare = without(without(case, pass.roles().unusual), pass.roles().usual);
    match pass {
        Pass::Forward => table.add(Medium, "experts/bare", bare),
        Pass::Backward => {
            for role in ["dx", "dweights", "ddown", "dgate_up_bias"] {
                table.add(
                    Medium,
                    &format!("experts/only-{role}"),
                    bare.clone().with(&[role]),
                );
            }
        }
    }
}

fn loads(table: &mut Table, pass: &'static Pass) {
    // One expert has several rows of tiles, and the gradients of those with no token have no step.
    let skewed = Values::new(|entry, _| if entry % 16 == 0 { 3.0 } else { 1.0 });
    for (level, experts, size, multiprocessors) in [
        (Small, 4, [110, 2, 8, 8], 1),
        (Large, 40, [2100, 2, 264, 136], 4),
    ] {
        let mut case = pass
            .case(Bf16, usual(experts), size)
            .holding("indices", skewed.clone());
        case.options.sm_margin = table.margin_leaving(multiprocessors);
        table.add(level, "experts/skewed", case);
    }
    let case = pass
        .case(Bf16, in_fp8(4), [80, 2, 8, 8])
        .holding("indices", skewed);
    table.add(
        Medium,
        "experts/fp8-skewed",
        without(case, &["kept"][..usize::from(*pass == Pass::Forward)]),
    );
    table.add(
        Large,
        "experts/many",
        pass.case(Bf16, usual(300), [200, 4, 72, 24]),
    );
    for (case, _) in table.with_each_plan(&pass.case(Bf16, usual(5), [600, 2, 136, 200])) {
        table.add(Large, "experts/plans", case);
    }
    for size in [[0, 2, 8, 8], [3, 0, 8, 8]] {
        table.add(Medium, "experts/edges", pass.case(Bf16, usual(2), size));
        table.add(
            Medium,
            "experts/fp8-edges",
            pass.case(Bf16, in_fp8(2), size),
        );
    }
}

/// Each is the case of one gate and a width of 1, eight times over.
fn stated(table: &mut Table, pass: &'static Pass) {
    // Expert e maps 1 to e + 1.
    let three = |tokens, choices, indices: Values| {
        let case = pass.case(Bf16, usual(3), [tokens, choices, 8, 8]);
        let case = (without(case, pass.roles().unusual).holding("x", 1.0))
            .holding(
                "gate_up",
                Values::new(|row, _| if row % 16 < 8 { 4.0 } else { 1.0 / 256.0 }),
            )
            .holding("down", Values::new(|row, _| (row / 8 + 1) as f64 / 8.0))
            .holding("weights", [0.5, 0.25])
            .holding("indices", indices);
        if case.has("dy") {
            case.holding("dy", 0.125)
        } else {
            case
        }
    };
    let giving = |case: Case, y: f64, dweights: [f64; 2]| match pass {
        Pass::Forward => case.giving_exactly("y", y),
        Pass::Backward => case.typed("dweights", F32).giving("dweights", dweights),
    };
    for (name, second, y, dweights) in [
        ("twice", 1.0, 1.5, [2.0, 2.0]),
        ("elsewhere", 3.0, 1.0, [2.0, 0.0]),
        ("negative", -1.0, f64::NAN, [2.0, f64::NAN]),
        ("beyond-32-bits", 4_294_967_297.0, f64::NAN, [2.0, f64::NAN]),
    ] {
        let case = giving(three(1, 2, [[1.0], [second]].into()), y, dweights);
        let level = if second < 0.0 { Small } else { Medium };
        table.add(level, &format!("experts/{name}"), case);
    }
    let mut case = giving(three(1, 2, [[0.0], [2.0]].into()), 1.25, [1.0, 3.0]);
    if *pass == Pass::Backward {
        let ddown = Values::new(|row, _| [0.5, 0.0, 0.25][row / 8] / 8.0);
        case = case
            .giving_exactly("ddown", ddown)
            .giving_exactly("dx", 2.5 / 8.0);
    }
    table.add(Medium, "experts/one-with-no-token", case);
    let case =
        three(3, 1, [[0.0], [1.0], [1.0]].into()).holding("x", [[1.0], [f64::NAN], [f64::NAN]]);
    table.add(Medium, "experts/nan-keeps-to-its-expert", case);

    let clamped = (ExpertLayout::new(2), Clamped { limit: 7.0 });
    let case = (pass.case(Bf16, clamped, [1, 2, 8, 8]).holding("x", 1.0))
        .holding(
            "gate_up",
            Values::new(|row, _| [9.0, -9.0, 0.0, 0.0][row / 8] / 8.0),
        )
        .holding("down", 0.125)
        .holding("down_bias", [[4.0], [8.0]])
        .holding("weights", [0.75, 0.25])
        .holding("indices", [[0.0], [1.0]]);
    let case = match pass {
        Pass::Forward => case.without("gate_up_bias"),
        Pass::Backward => case.holding("dy", 0.125),
    };
    table.add(
        Medium,
        "experts/bias-under-the-weight",
        giving(case, -26.499789, [-37.999719, 8.0]),
    );
}
