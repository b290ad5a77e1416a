//! The gated norm's reference, cases and benchmarks.

mod cases;

use super::raw::{GatedNorm, GatedNormBackward};
use crate::{
    DType, Norm, Rounding,
    ops::{
        glu::spec::silu,
        norm::spec::{EPS, NormDefinition},
    },
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Routes, Spec, Table,
        benchmark::{Benchmark, Calls},
        reference::{Approx, Sum, round},
    },
};

pub static KINDS: &[Kind] = &[FORWARD, BACKWARD];

const FORWARD: Kind = &Gated { is_backward: false };
const BACKWARD: Kind = &Gated { is_backward: true };

static BENCHMARKS: [Benchmark; 2] = [
    Benchmark::forward("gated", &["gated"], |setting| {
        Calls::of(setting.usual(FORWARD))
    }),
    Benchmark::backward("gated_bwd", &["gated"], |setting| {
        Calls::after(setting, FORWARD, BACKWARD)
    }),
];

/// The settings that both directions have.
#[derive(Clone, Copy, Default)]
struct Gating {
    is_first: bool,
    groups: usize,
    offset: f32,
    rounding: Rounding,
}

impl Gating {
    fn of(case: &Case) -> Self {
        let (is_first, groups, offset, rounding) = if case.has("dy") {
            let it: &GatedNormBackward = case.settings();
            (it.gate_first, it.groups, it.weight_offset, it.rounding)
        } else {
            let it: &GatedNorm = case.settings();
            (it.gate_first, it.groups, it.weight_offset, it.rounding)
        };
        Self {
            is_first,
            groups: groups.max(1),
            offset,
            rounding,
        }
    }

    fn apply(self, case: Case) -> Case {
        let all = (self.is_first, self.groups, self.offset, self.rounding);
        match case.has("dy") {
            true => case.setting(|it: &mut GatedNormBackward| {
                (it.gate_first, it.groups, it.weight_offset, it.rounding) = all
            }),
            false => case.setting(|it: &mut GatedNorm| {
                (it.gate_first, it.groups, it.weight_offset, it.rounding) = all
            }),
        }
    }
}

/// One group of one row.
struct Group<'a> {
    definition: NormDefinition<'a>,
    /// Among the values of the rows that are at hand, and among the statistics.
    start: usize,
    place: usize,
    gates: Vec<[Approx; 2]>,
    /// What is normalised.
    input: Vec<Approx>,
}

fn groups<'a>(case: &Case, inputs: &'a Inputs) -> impl Iterator<Item = Group<'a>> + use<'a> {
    let (gating, dtype) = (Gating::of(case), case.dtype);
    let width = inputs.columns / gating.groups;
    (0..inputs.rows.len() * gating.groups).map(move |index| {
        let (row, group) = (index / gating.groups, index % gating.groups);
        let [x, gates] = ["x", "gate"].map(|role| &inputs.values[role][index * width..][..width]);
        let gates: Vec<_> = gates.iter().map(|&gate| silu(gate)).collect();
        let gated = |(&x, gate): (_, &[Approx; 2])| {
            if gating.is_first {
                gate[0] * x
            } else {
                Approx::exact(x)
            }
        };
        Group {
            definition: NormDefinition {
                weight: inputs
                    .get("weight")
                    .map(|all| &all[group * width..][..width]),
                weight_offset: gating.offset,
                rounding: gating.rounding,
                ..NormDefinition::new(Norm::Rms, dtype, EPS)
            },
            start: index * width,
            place: inputs.rows[row] * gating.groups + group,
            input: x.iter().zip(&gates).map(gated).collect(),
            gates,
        }
    })
}

struct Gated {
    is_backward: bool,
}

impl Spec for Gated {
    fn name(&self) -> &'static str {
        if self.is_backward {
            "gated-bwd"
        } else {
            "gated-fwd"
        }
    }

    fn blank(&self) -> Call {
        let it = Case::PLACEHOLDER;
        match self.is_backward {
            true => Box::new(GatedNormBackward::new(it, it, it, Case::ARRAY, it, it)),
            false => Box::new(GatedNorm::new(it, it, it, EPS)),
        }
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let (mut expected, is_first) = (Expected::default(), Gating::of(case).is_first);
        let mut dweight = vec![Sum::default(); inputs.columns];
        for Group {
            definition,
            start,
            place,
            gates,
            input,
        } in groups(case, inputs)
        {
            let columns = || 0..input.len();
            let gated_last = |value: Approx, at: usize| {
                if is_first {
                    value
                } else {
                    value * gates[at][0]
                }
            };
            if !self.is_backward {
                let row = definition.forward(&input);
                expected.add("y", columns().map(|at| gated_last(row.y[at], at)));
                expected.add("rstd", [row.rstd]);
                continue;
            }
            let [x, dy] = ["x", "dy"].map(|role| &inputs.values[role][start..]);
            let dweighted: Vec<_> = columns().map(|at| gated_last(dy[at].into(), at)).collect();
            let row =
                definition.backward(&input, &dweighted, 0.0, inputs.values["rstd"][place], None);
            for (at, [gate, slope]) in gates.iter().copied().enumerate() {
                let (dx, dgated) = match is_first {
                    true => (row.dx[at] * gate, row.dx[at] * x[at]),
                    false => (row.dx[at], row.y[at] * dy[at]),
                };
                expected.add("dx", [dx]);
                expected.add("dgate", [dgated * slope]);
                dweight[(start + at) % inputs.columns] += row.dweight_terms[at];
            }
        }
        expected.add("dweight", dweight.iter().map(Sum::total));
        expected
    }

    fn roles(&self) -> Roles {
        Roles {
            usual: if self.is_backward {
                &["weight", "dweight"]
            } else {
                &["weight", "rstd"]
            },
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

    fn size_of(&self, case: &Case, _: Role) -> (usize, usize) {
        (1, case.rows * Gating::of(case).groups)
    }

    fn derive_inputs(&self, case: &Case, inputs: &mut Inputs) {
        if self.is_backward {
            let rstd = |it: Group| round(DType::F32, it.definition.statistics(&it.input).1.value);
            let stored = groups(case, inputs).map(rstd).collect();
            inputs.values.insert("rstd", stored);
        }
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table, self);
    }

    /// Random layouts have slabs, which groups cannot.
    fn randomise(&self, case: Case, dice: &mut Dice, _: bool) -> Case {
        let gating = Gating {
            is_first: dice.one_in(2),
            groups: 1,
            offset: dice.pick(&[0.0, 1.0]),
            rounding: dice.pick(&[Rounding::Single, Rounding::Llama]),
        };
        gating.apply(case)
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        std::slice::from_ref(&BENCHMARKS[usize::from(self.is_backward)])
    }
}
