//! The log-probabilities' reference, cases and benchmarks.

mod cases;
mod reference;

pub use reference::Row;

use super::{
    raw::{LogProbs, LogProbsBackward},
    settings::ProbabilityOptions,
};
use crate::{
    DType,
    raw::Array,
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Spec, Table, Values,
        benchmark::{Benchmark, Calls},
        reference::round,
    },
};

pub static KINDS: &[Kind] = &[FORWARD, BACKWARD];

const FORWARD: Kind = &Probabilities { is_backward: false };
const BACKWARD: Kind = &Probabilities { is_backward: true };
const SAVED: [Role; 4] = ["log_prob", "entropy", "peak", "log_sum"];

static BENCHMARKS: [Benchmark; 2] = [
    Benchmark::forward("log_probs", &["log_probs"], |setting| {
        Calls::of(setting.usual(FORWARD))
    }),
    Benchmark::backward("log_probs_bwd", &["log_probs"], |setting| {
        Calls::after(setting, FORWARD, BACKWARD)
    }),
];

struct Probabilities {
    is_backward: bool,
}

impl Spec for Probabilities {
    fn name(&self) -> &'static str {
        if self.is_backward {
            "log-probs-bwd"
        } else {
            "log-probs-fwd"
        }
    }

    fn blank(&self) -> Call {
        let (matrix, array) = (Case::PLACEHOLDER, Array::new(0, DType::F32, 1));
        match self.is_backward {
            true => Box::new(LogProbsBackward::new(
                matrix, array, array, array, array, array, matrix,
            )),
            false => Box::new(LogProbs::new(matrix, array, array)),
        }
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let mut expected = Expected::default();
        for (index, row) in self.rows(case, inputs) {
            let given = |role| inputs.get(role).map_or(0.0, |all| all[index]);
            if self.is_backward {
                expected.add(
                    "gradient",
                    row.backward(SAVED.map(given), ["dlog_prob", "dentropy"].map(given)),
                );
                continue;
            }
            let (saved, others) = match case.has("others") {
                true => row.forward_of_shard(),
                false => (row.forward(), Default::default()),
            };
            expected.add("others", [others]);
            expected.add("top_logit", [row.top_logit()]);
            (SAVED.into_iter().zip(saved)).for_each(|(role, value)| expected.add(role, [value]));
            expected.add("is_top1", [f64::from(row.is_top1(saved[0]))]);
        }
        expected
    }

    fn roles(&self) -> Roles {
        let usual: &[_] = match self.is_backward {
            true => &["dlog_prob", "dentropy"],
            false => &["entropy", "is_top1", "peak", "log_sum"],
        };
        Roles {
            usual,
            ..Roles::default()
        }
    }

    fn derive_inputs(&self, case: &Case, inputs: &mut Inputs) {
        if self.is_backward {
            let saved: Vec<_> = self
                .rows(case, inputs)
                .map(|(_, row)| row.forward())
                .collect();
            for (place, role) in SAVED.into_iter().enumerate() {
                let stored = saved.iter().map(|row| round(DType::F32, row[place].value));
                inputs.values.insert(role, stored.collect());
            }
        }
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table, self);
    }

    fn randomise(&self, case: Case, dice: &mut Dice, is_plain: bool) -> Case {
        let options = ProbabilityOptions {
            temperature: dice.pick(&[1.0, 0.3, 2.5]),
            softcap: dice.pick(&[None, Some(2.0), Some(100.0)]),
            ignore_index: dice.pick(&[-100, 0]),
        };
        if is_plain {
            case
        } else {
            defined(case, options)
        }
    }

    fn with_every_term(&self, case: Case) -> Case {
        defined(
            case,
            ProbabilityOptions {
                temperature: 0.7,
                softcap: Some(5.0),
                ..Default::default()
            },
        )
    }

    /// The targets of the zeros are 0, and so are ignored.
    fn among_zeros(&self, usual: Case) -> Vec<Case> {
        let case = usual.holding("targets", Values::new(|row, _| row as f64 + 1.0));
        vec![defined(
            case,
            ProbabilityOptions {
                ignore_index: 0,
                ..Default::default()
            },
        )]
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        std::slice::from_ref(&BENCHMARKS[usize::from(self.is_backward)])
    }
}

impl Probabilities {
    fn rows<'a>(
        &self,
        case: &Case,
        inputs: &'a Inputs,
    ) -> impl Iterator<Item = (usize, Row)> + use<'a> {
        let (options, shard) = match self.is_backward {
            true => {
                let call = case.settings::<LogProbsBackward>();
                (call.definition, call.shard)
            }
            false => {
                let call = case.settings::<LogProbs>();
                (call.definition, call.shard)
            }
        };
        let row = move |(index, logits)| {
            (
                index,
                Row::new(options, shard, logits, inputs.values["targets"][index]),
            )
        };
        inputs.rows_of("logits").map(row)
    }
}

fn defined(case: Case, options: ProbabilityOptions) -> Case {
    match case.has("gradient") {
        true => case.setting(|it: &mut LogProbsBackward| it.definition = options),
        false => case.setting(|it: &mut LogProbs| it.definition = options),
    }
}
