//! The reference and the cases of a divergence between two heads.

use super::{USUAL_DEPTH, cases::USUAL, expect_gradients};
use crate::{
    DType::{Bf16, F32, I32},
    ops::divergence::spec::reference::divergence,
    raw::LinearDivergence,
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles,
        Size::*,
        Spec, Strides, Table, Values,
        reference::{Approx, Dense},
    },
};

pub const KIND: Kind = &Heads;

const TEACHER_DEPTH: usize = 40;

struct Heads;

impl Spec for Heads {
    fn name(&self) -> &'static str {
        "linear-divergence"
    }

    fn is_by_rows(&self) -> bool {
        false
    }

    fn needs_hopper(&self) -> bool {
        true
    }

    fn blank(&self) -> Call {
        let it = Case::PLACEHOLDER;
        Box::new(LinearDivergence::new(it, it, it, it, Case::ARRAY))
    }

    fn roles(&self) -> Roles {
        Roles {
            usual: &["dinput", "dweight"],
            unusual: &["bias", "teacher_bias", "dbias", "mask", "upstream"],
            needed: &[],
        }
    }

    fn size_of(&self, case: &Case, role: Role) -> (usize, usize) {
        match role {
            "input" => (case.rows, USUAL_DEPTH),
            "teacher_input" => (case.rows, TEACHER_DEPTH),
            "teacher_weight" => (case.columns, case.shape("teacher_input").columns),
            "dinput" => (case.rows, case.shape("input").columns),
            _ => (case.columns, case.shape("input").columns),
        }
    }

    fn draw(&self, role: Role, dice: &mut Dice) -> Option<(f64, f64)> {
        match role {
            "input" | "teacher_input" => Some((0.0, dice.between(0.5, 2.0))),
            "weight" | "teacher_weight" => Some((0.0, 0.5)),
            _ => None,
        }
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let call = case.settings::<LinearDivergence>();
        let logits = |[input, weight, bias]: [Role; 3], scale: f32| {
            let [input, weight] = [input, weight].map(|role| inputs.matrix(case, role));
            let sums = input.times(&weight, inputs.get(bias));
            sums.map(|it| it * f64::from(scale)).rounded_to(Bf16)
        };
        let student = logits(["input", "weight", "bias"], call.head.logit_scale);
        let teacher = logits(
            ["teacher_input", "teacher_weight", "teacher_bias"],
            call.teacher_logit_scale.unwrap_or(1.0),
        );
        let (mut expected, mut values, mut counted) = (Expected::default(), vec![], vec![]);
        for row in 0..case.rows {
            let given = |role| inputs.get(role).map_or(1.0, |all| all[row % all.len()]);
            if given("mask") == 0.0 {
                expected.add("divergence", [0.0]);
                values.extend(vec![Approx::exact(0.0); case.columns]);
                continue;
            }
            let (value, gradient) = divergence(call.definition, student.row(row), teacher.row(row));
            expected.add("divergence", [value]);
            values.extend(gradient.into_iter().map(|it| it * given("upstream")));
            counted.push(row);
        }
        let (size, head) = ([case.rows, case.columns], (call.head, false));
        let gradient = Dense { size, values };
        expect_gradients(&mut expected, (case, inputs), head, gradient, &counted);
        expected
    }

    fn cases(&'static self, table: &mut Table) {
        table.add(Small, "head/usual", usual(USUAL, 0.0));
        // Each is of q = [1/2, 1/2] and p = [3/4, 1/4].
        let known = [
            ("kl", 0.0, 0.130812),
            ("jsd", 0.5, 0.033822),
            ("reverse", 1.0, 0.143841),
        ];
        for (name, beta, value) in known {
            options(table, name, beta);
            hard(table, name, beta, value);
        }
        sizes(table);
    }
}

fn usual([m, n, k]: [usize; 3], beta: f32) -> Case {
    let case = Case::usual(KIND, Bf16, m, n).sized("input", m, k);
    case.setting(|it: &mut LinearDivergence| it.definition.beta = beta)
}

fn full(size: [usize; 3], beta: f32) -> Case {
    usual(size, beta).with(KIND.roles().unusual)
}

fn chunked(case: Case, rows: usize) -> Case {
    case.setting(|it: &mut LinearDivergence| it.head.chunk_rows = Some(rows))
}

fn options(table: &mut Table, name: &str, beta: f32) {
    let case = full(USUAL, beta).typed("mask", I32).per_row("upstream");
    let scaled = case.setting(|it: &mut LinearDivergence| {
        (it.head.logit_scale, it.teacher_logit_scale) = (-0.75, Some(1.5));
        it.definition.temperature = 0.7;
    });
    let size = if beta == 0.5 { Small } else { Medium };
    table.add(size, &format!("head/every-term-{name}"), scaled.clone());
    let capped = scaled.setting(|it: &mut LinearDivergence| {
        it.definition.student_softcap = (beta < 1.0).then_some(5.0);
        it.definition.teacher_softcap = (beta > 0.0).then_some(3.0);
    });
    table.add(size, &format!("head/capped-{name}"), capped);
    let alone = usual([5, 43, 8], beta).without("dinput").without("dweight");
    table.add(Medium, &format!("head/no-gradient-{name}"), alone);
    // A thread has several packets, and several parts.
    let wide = full([3, 100_003, 8], beta);
    table.add(Large, &format!("head/wide-{name}"), wide);
}

fn hard(table: &mut Table, name: &str, beta: f32, value: f64) {
    let last_two = |ends: [f64; 2]| {
        Values::new(move |_, at| match (at + 2).checked_sub(USUAL[1]) {
            Some(place) => ends[place],
            None => f64::NEG_INFINITY,
        })
    };
    let case = (full([2, USUAL[1], 8], beta).holding("mask", [[7.0], [0.0]]))
        .setting(|it: &mut LinearDivergence| it.definition.temperature = 1.0 / 3f32.ln())
        .holding("input", [[0.0], [f64::NAN]])
        .holding("teacher_input", [[0.0], [f64::NAN]])
        .holding("bias", last_two([0.0, 0.0]))
        .holding("teacher_bias", last_two([1.0, 0.0]))
        .giving("divergence", [[value], [0.0]]);
    table.add(Medium, &format!("head/masked-{name}"), case);
    let spoilt = usual([3, 43, 8], beta).holding("teacher_input", [[1.0], [f64::NAN], [0.5]]);
    table.add(Medium, &format!("head/nan-{name}"), spoilt);
}

fn sizes(table: &mut Table) {
    for size in [[0, 8, 8], [1, 1, 8]] {
        table.add(Medium, "head/edges", full(size, 0.0));
    }
    let masked = full([3, 8, 8], 0.0).holding("mask", 0.0);
    table.add(Medium, "head/all-ignored", masked);
    let case = full([5, 40, 72], 0.5).shifted("workspace", 1);
    let padded = |case: Case, role| case.laid_out(role, Strides::rows(88));
    let strided = case.matrices().into_iter().fold(case, padded);
    table.add(Medium, "head/strided", strided);

    // The last chunk has no token that counts.
    let case = full([140, 40, 8], 0.0).holding("mask", Values::new(|row, _| (row % 2) as f64));
    table.add(Small, "head/chunks", chunked(case.clone(), 64));
    let case = (case.without("mask").typed("dinput", F32)).typed("dweight", F32);
    table.add(Medium, "head/chunks-to-f32", chunked(case, 64));
    let mut case = chunked(full([900, 2003, 264], 0.5), 320);
    case.options.sm_margin = table.margin_leaving(4);
    table.add(Large, "head/many-turns", case);
    table.add(Large, "head/chunks", usual([5300, 520, 72], 0.0));
}
