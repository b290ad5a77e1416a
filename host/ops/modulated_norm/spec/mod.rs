//! The modulated norms' reference, cases and benchmarks.

mod cases;

use super::raw::{ModulatedNorm, ModulatedNormBackward};
use crate::{
    DType, Norm, Rounding,
    ops::norm::spec::{EPS, NormDefinition},
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Routes, Spec, Table,
        benchmark::{Benchmark, Calls},
        reference::{Approx, Sum, round},
    },
};

pub static KINDS: &[Kind] = &[FORWARD, BACKWARD];

const FORWARD: Kind = &Modulated { is_backward: false };
const BACKWARD: Kind = &Modulated { is_backward: true };

static BENCHMARKS: [Benchmark; 2] = [
    Benchmark::forward("modulated", &["modulated"], |setting| {
        Calls::of(setting.usual(FORWARD))
    }),
    Benchmark::backward("modulated_bwd", &["modulated"], |setting| {
        Calls::after(setting, FORWARD, BACKWARD)
    }),
];

/// A LayerNorm, unless a case says otherwise.
struct Modulated {
    is_backward: bool,
}

impl Spec for Modulated {
    fn name(&self) -> &'static str {
        if self.is_backward {
            "modulated-bwd"
        } else {
            "modulated-fwd"
        }
    }

    fn blank(&self) -> Call {
        let it = Case::PLACEHOLDER;
        match self.is_backward {
            true => Box::new(ModulatedNormBackward::new(
                Norm::Layer,
                it,
                it,
                it,
                Case::ARRAY,
                it,
            )),
            false => Box::new(ModulatedNorm::new(Norm::Layer, it, it, it, EPS)),
        }
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let (definition, columns) = (definition(case, inputs), inputs.columns);
        let (mut expected, samples) = (Expected::default(), case.shape("scale").total_rows());
        let mut of_samples = vec![[Sum::default(); 2]; samples * columns];
        let mut of_all = vec![[Sum::default(); 2]; columns];
        for (index, x) in inputs.rows_of("x") {
            let first = index / (case.rows / samples) * columns;
            let table = |role, at| inputs.get(role).map_or(0.0, |all| all[first + at]);
            let factor = |at| Approx::exact(table("scale", at)) + 1.0;
            let Some(dy) = inputs.row("dy", index) else {
                let row = definition.forward(x);
                expected.add(
                    "y",
                    (0..columns).map(|at| row.y[at] * factor(at) + table("shift", at)),
                );
                expected.add("mean", [row.mean]);
                expected.add("rstd", [row.rstd]);
                continue;
            };
            let [mean, rstd] =
                ["mean", "rstd"].map(|role| inputs.get(role).map_or(0.0, |all| all[index]));
            let daffine: Vec<_> = (0..columns).map(|at| factor(at) * dy[at]).collect();
            let row = definition.backward(x, &daffine, mean, rstd, None);
            for at in 0..columns {
                of_samples[first + at][0] += row.y[at] * dy[at];
                of_samples[first + at][1] += dy[at].into();
                of_all[at][0] += row.dweight_terms[at];
                of_all[at][1] += row.dbias_terms[at];
            }
            expected.add("dx", row.dx);
        }
        for (roles, sums) in [
            (["dscale", "dshift"], of_samples),
            (["dweight", "dbias"], of_all),
        ] {
            (0..2)
                .for_each(|side| expected.add(roles[side], sums.iter().map(|it| it[side].total())));
        }
        expected
    }

    fn roles(&self) -> Roles {
        match self.is_backward {
            true => Roles {
                needed: &["mean"],
                usual: &["dscale", "dshift"],
                unusual: &["weight", "bias", "dweight", "dbias"],
            },
            false => Roles {
                needed: &[],
                usual: &["shift", "mean", "rstd"],
                unusual: &["weight", "bias"],
            },
        }
    }

    fn routes(&self) -> Routes {
        if self.is_backward {
            Routes::Summing
        } else {
            Routes::Plain
        }
    }

    /// A few samples, where the rows can be shared out so.
    fn size_of(&self, case: &Case, role: Role) -> (usize, usize) {
        let usual = [4, 3, 2]
            .into_iter()
            .find(|it| case.rows.is_multiple_of(*it));
        let samples = case.operands["scale"]
            .size
            .map_or(usual.unwrap_or(1), |(rows, _)| rows);
        match role {
            "scale" | "shift" => (samples, case.columns),
            _ => (1, samples * case.columns),
        }
    }

    fn derive_inputs(&self, case: &Case, inputs: &mut Inputs) {
        if self.is_backward {
            let definition = definition(case, inputs);
            let stored = |statistic: Approx| round(DType::F32, statistic.value);
            let rows = inputs.rows_of("x").map(|(_, x)| definition.statistics(x));
            let (means, rstds) = rows
                .map(|(mean, rstd)| (stored(mean), stored(rstd)))
                .unzip();
            inputs.values.extend([("mean", means), ("rstd", rstds)]);
        }
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table, self);
    }

    fn randomise(&self, case: Case, dice: &mut Dice, _: bool) -> Case {
        let (norm, rounding) = (
            dice.pick(&[Norm::Rms, Norm::Layer]),
            dice.pick(&[Rounding::Single, Rounding::Llama]),
        );
        let samples = dice.pick(&[1, case.rows, case.shape("scale").rows]);
        in_samples(
            defined(case, norm, dice.pick(&[0.0, 1.0]), rounding),
            samples,
        )
    }

    fn row_by_row(&self, case: Case) -> Case {
        in_samples(case, 1)
    }

    fn among_zeros(&self, usual: Case) -> Vec<Case> {
        let case = in_samples(usual, 1);
        vec![if self.is_backward {
            case
        } else {
            case.holding("shift", 0.0)
        }]
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        std::slice::from_ref(&BENCHMARKS[usize::from(self.is_backward)])
    }
}

fn definition<'a>(case: &Case, inputs: &'a Inputs) -> NormDefinition<'a> {
    let (norm, weight_offset, rounding) = if case.has("dy") {
        let it: &ModulatedNormBackward = case.settings();
        (it.norm, it.weight_offset, it.rounding)
    } else {
        let it: &ModulatedNorm = case.settings();
        (it.norm, it.weight_offset, it.rounding)
    };
    NormDefinition {
        weight: inputs.get("weight"),
        bias: inputs.get("bias"),
        weight_offset,
        rounding,
        ..NormDefinition::new(norm, case.dtype, EPS)
    }
}

fn defined(case: Case, norm: Norm, offset: f32, rounding: Rounding) -> Case {
    let all = (norm, offset, rounding);
    let case = if norm == Norm::Rms {
        case.without("mean")
    } else {
        case
    };
    match case.has("dy") {
        true => case.setting(|it: &mut ModulatedNormBackward| {
            (it.norm, it.weight_offset, it.rounding) = all
        }),
        false => {
            case.setting(|it: &mut ModulatedNorm| (it.norm, it.weight_offset, it.rounding) = all)
        }
    }
}

fn in_samples(case: Case, samples: usize) -> Case {
    let columns = case.columns;
    case.sized("scale", samples, columns)
}
