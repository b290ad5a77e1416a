//! The rotations' specs and benchmarks.

mod cases;
mod reference;

use super::raw::{Rope, RopeBackward};
use crate::{
    Rounding,
    ops::norm::spec::EPS,
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Routes, Spec, Table,
        benchmark::{Benchmark, Calls, Setting},
    },
};

pub static KINDS: &[Kind] = &[FORWARD, BACKWARD];

const FORWARD: Kind = &Rotary { is_backward: false };
const BACKWARD: Kind = &Rotary { is_backward: true };
const KEYS: [Role; 4] = ["k", "k_out", "dk_out", "dk"];
const FAMILY: &[&str] = &["rope"];

static BENCHMARKS: [[Benchmark; 2]; 2] = [
    [
        Benchmark::forward("rope", FAMILY, |it| {
            Calls::of(without_norm(of_tokens(FORWARD, it)))
        }),
        Benchmark::forward("norm_rope", FAMILY, |it| Calls::of(of_tokens(FORWARD, it))),
    ],
    [
        Benchmark::backward("rope_bwd", FAMILY, |it| {
            Calls::of(without_norm(of_tokens(BACKWARD, it)))
        }),
        Benchmark::backward("norm_rope_bwd", FAMILY, |it| Calls {
            setup: Some(of_tokens(FORWARD, it)),
            ..Calls::of(of_tokens(BACKWARD, it))
        }),
    ],
];

/// A row is a token's queries, in heads of 128 if it divides so, and there is a key for every four.
fn of_tokens(kind: Kind, setting: &Setting) -> Case {
    let width = if setting.columns.is_multiple_of(128) {
        128
    } else {
        setting.columns
    };
    let heads = setting.columns / width;
    with_heads(
        Case::usual(kind, setting.dtype, setting.rows * heads, width),
        heads,
        heads.div_ceil(4),
    )
}

/// The settings that both directions have.
#[derive(Clone, Copy)]
struct Rotation {
    heads: usize,
    interleaved: bool,
    offset: f32,
    rounding: Rounding,
}

impl Rotation {
    fn of(case: &Case) -> Self {
        let (heads, interleaved, offset, rounding) = if case.has("dq") {
            let it: &RopeBackward = case.settings();
            (it.heads, it.interleaved, it.weight_offset, it.rounding)
        } else {
            let it: &Rope = case.settings();
            (it.heads, it.interleaved, it.weight_offset, it.rounding)
        };
        Self {
            heads,
            interleaved,
            offset,
            rounding,
        }
    }

    fn change(case: Case, change: impl FnOnce(&mut Self)) -> Case {
        let mut it = Self::of(&case);
        change(&mut it);
        let all = (it.heads, it.interleaved, it.offset, it.rounding);
        match case.has("dq") {
            true => case.setting(|it: &mut RopeBackward| {
                (it.heads, it.interleaved, it.weight_offset, it.rounding) = all
            }),
            false => case.setting(|it: &mut Rope| {
                (it.heads, it.interleaved, it.weight_offset, it.rounding) = all
            }),
        }
    }

    /// A token's queries and keys.
    fn heads_of(self, case: &Case) -> [usize; 2] {
        let keys = KEYS.into_iter().find(|role| case.has(role));
        let rows = keys.map_or(0, |role| case.shape(role).total_rows());
        [
            self.heads,
            rows.checked_div(case.rows / self.heads).unwrap_or(0),
        ]
    }
}

fn with_heads(case: Case, queries: usize, keys: usize) -> Case {
    let (rows, columns) = (case.rows / queries * keys, case.columns);
    let case = Rotation::change(case, |it| it.heads = queries);
    KEYS.into_iter()
        .fold(case, |case, role| match case.has(role) {
            true => case.sized(role, rows, columns),
            false => case,
        })
}

fn with_tables(case: Case, positions: usize, width: usize) -> Case {
    case.sized("cos", positions, width)
        .sized("sin", positions, width)
}

fn without_norm(case: Case) -> Case {
    let saved: &[_] = if case.has("dq") {
        &["q", "k", "dq_weight", "dk_weight"]
    } else {
        &[]
    };
    (["q_weight", "k_weight", "rstd"].iter().chain(saved))
        .fold(case, |case, role| case.without(role))
}

fn without_keys(case: Case) -> Case {
    (KEYS.into_iter().chain(["k_weight", "dk_weight"])).fold(case, Case::without)
}

/// Unless a case says otherwise, a token has one query and one key, and every column that can turns.
struct Rotary {
    is_backward: bool,
}

impl Spec for Rotary {
    fn name(&self) -> &'static str {
        if self.is_backward {
            "rope-bwd"
        } else {
            "rope-fwd"
        }
    }

    fn blank(&self) -> Call {
        let it = Case::PLACEHOLDER;
        if self.is_backward {
            return Box::new(RopeBackward::new(1, it, it, it, it));
        }
        let mut forward = Rope::new(1, it, it, it, it);
        forward.eps = EPS;
        Box::new(forward)
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        reference::expect(case, inputs)
    }

    fn roles(&self) -> Roles {
        let usual: &[_] = match self.is_backward {
            true => &[
                "dk_out",
                "dk",
                "q",
                "k",
                "q_weight",
                "k_weight",
                "rstd",
                "dq_weight",
                "dk_weight",
            ],
            false => &["k", "k_out", "q_weight", "k_weight", "rstd"],
        };
        Roles {
            usual,
            ..Roles::default()
        }
    }

    fn routes(&self) -> Routes {
        if self.is_backward {
            Routes::Summing
        } else {
            Routes::Plain
        }
    }

    fn size_of(&self, case: &Case, role: Role) -> (usize, usize) {
        let rotation = Rotation::of(case);
        let tokens = case.rows / rotation.heads;
        match role {
            "cos" | "sin" => (tokens, case.columns / 2 * 2),
            "rstd" => (1, tokens * rotation.heads_of(case).iter().sum::<usize>()),
            "dq_weight" | "dk_weight" => (1, case.columns),
            _ => (tokens, case.columns),
        }
    }

    fn mend(&self, case: Case) -> Case {
        let is_wide = |role| case.has(role) && case.shape(role).dtype != case.dtype;
        match ["q_weight", "k_weight"].map(is_wide) {
            [true, _] if case.has("k_weight") => case.typed("k_weight", crate::DType::F32),
            [_, true] => case.typed("q_weight", crate::DType::F32),
            _ => case,
        }
    }

    fn derive_inputs(&self, case: &Case, inputs: &mut Inputs) {
        if self.is_backward && case.has("rstd") {
            let stored = reference::statistics(case, inputs);
            inputs.values.insert("rstd", stored);
        }
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table, self);
    }

    fn randomise(&self, case: Case, dice: &mut Dice, is_plain: bool) -> Case {
        let queries = dice.pick(&[1, 2, 3, 4]);
        let queries = if case.rows.is_multiple_of(queries) {
            queries
        } else {
            1
        };
        let (tokens, half) = (case.rows / queries, case.columns / 2);
        let mut case = with_heads(case.with(self.roles().usual), queries, dice.pick(&[1, 2]));
        for drop in [without_norm, without_keys] {
            case = if dice.one_in(3) { drop(case) } else { case };
        }
        if is_plain {
            return case;
        }
        let case = with_tables(
            case,
            dice.pick(&[tokens, 1]),
            2 * (half >> dice.pick(&[0, 0, 1, 2])),
        );
        Rotation::change(case, |it| {
            (it.interleaved, it.offset) = (dice.one_in(2), dice.pick(&[0.0, 1.0]));
            it.rounding = dice.pick(&[Rounding::Single, Rounding::Llama]);
        })
    }

    fn row_by_row(&self, case: Case) -> Case {
        let width = case.shape("cos").columns;
        with_tables(case, 1, width)
    }

    fn among_zeros(&self, usual: Case) -> Vec<Case> {
        vec![self.row_by_row(without_keys(without_norm(usual)))]
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        &BENCHMARKS[usize::from(self.is_backward)]
    }
}
