//! The experts' reference. It rounds wherever a layer of single products would.

mod cases;

use super::raw::{Experts, ExpertsBackward};
use crate::{
    Activation, ExpertLayout, Scaling,
    ops::{
        linear::stored,
        linear_glu::spec::{gated, ungated},
    },
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Spec, Table,
        reference::{Approx, Dense, Scaled, Sum, round},
    },
};

pub static KINDS: &[Kind] = &[&Pass::Forward, &Pass::Backward];

const USUAL_CHOICES: usize = 2;
const USUAL_GATES: usize = 24;

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Backward,
}

impl Pass {
    fn settings(self, case: &Case) -> (ExpertLayout, Activation) {
        match self {
            Self::Forward => {
                let it = case.settings::<Experts>();
                (it.layout, it.activation)
            }
            Self::Backward => {
                let it = case.settings::<ExpertsBackward>();
                (it.layout, it.activation)
            }
        }
    }

    fn gates(self, case: &Case) -> usize {
        match (self.settings(case).0, case.shape("down")) {
            (layout, down) if layout.transposed => down.rows / layout.experts,
            (_, down) => down.columns,
        }
    }
}

impl Spec for Pass {
    fn name(&self) -> &'static str {
        match self {
            Self::Forward => "experts-fwd",
            Self::Backward => "experts-bwd",
        }
    }

    fn is_by_rows(&self) -> bool {
        false
    }

    fn needs_hopper(&self) -> bool {
        true
    }

    fn column_multiple(&self) -> usize {
        8
    }

    fn blank(&self) -> Call {
        let (layout, silu) = (ExpertLayout::new(2), Activation::Silu);
        let (it, list) = (Case::PLACEHOLDER, Case::ARRAY);
        match self {
            Self::Forward => Box::new(Experts::new(layout, silu, it, list, it, it, it, it)),
            Self::Backward => Box::new(ExpertsBackward::new(
                layout, silu, it, list, it, it, it, it, it,
            )),
        }
    }

    fn roles(&self) -> Roles {
        let (usual, unusual): (&[_], &[_]) = match self {
            Self::Forward => (&["kept", "bad_index"], &["gate_up_bias", "down_bias"]),
            Self::Backward => (
                &["dx", "dweights", "dgate_up", "ddown"],
                &["down_bias", "dgate_up_bias", "ddown_bias"],
            ),
        };
        Roles {
            usual,
            unusual,
            needed: &[],
        }
    }

    /// A case may size `weights` and `down`, and the rest follow.
    fn size_of(&self, case: &Case, role: Role) -> (usize, usize) {
        let ((layout, _), width) = (self.settings(case), case.columns);
        let stack = |size| {
            let [rows, columns] = stored(size, layout.transposed);
            (layout.experts * rows, columns)
        };
        let choices = || case.shape("weights").columns;
        match role {
            "weights" => (case.rows, USUAL_CHOICES),
            "down" => stack([width, USUAL_GATES]),
            "dweights" => (case.rows, choices()),
            "indices" => (case.rows * choices(), 1),
            "ddown" => stack([width, self.gates(case)]),
            "gate_up" | "dgate_up" => stack([2 * self.gates(case), width]),
            "kept" => (layout.slots(case.rows * choices()), 2 * self.gates(case)),
            "gate_up_bias" | "dgate_up_bias" => (layout.experts, 2 * self.gates(case)),
            _ => (layout.experts, width),
        }
    }

    fn draw(&self, role: Role, _: &mut Dice) -> Option<(f64, f64)> {
        match role {
            "indices" | "bad_index" => None,
            "gate_up" | "down" => Some((0.0, 0.25)),
            _ => Some((0.0, 2.0)),
        }
    }

    /// The rows of `kept` that are in use are the forward's. The rest are never touched.
    fn derive_inputs(&self, case: &Case, inputs: &mut Inputs) {
        if case.has("kept") {
            let (layer, kept) = (Layer::new(*self, case, inputs), case.shape("kept"));
            let sides = Vec::from_iter(layer.experts().flat_map(|it| layer.sides(&it).values));
            let mut values = match self {
                Self::Forward => Vec::new(),
                Self::Backward => sides.iter().map(|it| round(case.dtype, it.value)).collect(),
            };
            values.resize(kept.rows * kept.columns, f64::NAN);
            inputs.values.insert("kept", values);
        }
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let (layer, mut expected) = (Layer::new(*self, case, inputs), Expected::default());
        // For each choice: what it adds to its token's row, and the gradient of its weight.
        let is_bad = |index: &f64| !(0.0..=layer.layout.experts as f64).contains(index);
        let indices = &inputs.values["indices"];
        let unrouted = |index| Approx::exact(if is_bad(index) { f64::NAN } else { 0.0 });
        let mut dweights = Vec::from_iter(indices.iter().map(unrouted));
        let mut shares = Vec::from_iter(dweights.iter().map(|&it| vec![it; case.columns]));
        for expert in layer.experts() {
            let (rows, dots) = match self {
                Self::Forward => (layer.forward(&expert, &mut expected), Vec::new()),
                Self::Backward => layer.backward(&expert, &mut expected),
            };
            for (slot, &entry) in expert.entries.iter().enumerate() {
                shares[entry] = rows.row(slot).to_vec();
                dweights[entry] = dots.get(slot).copied().unwrap_or_default();
            }
        }
        let sums = Dense::from_fn([case.rows, case.columns], |token, at| {
            let own = &shares[token * layer.choices..][..layer.choices];
            Sum::of(own.iter().map(|share| share[at]))
        });
        expected.add(if *self == Self::Forward { "y" } else { "dx" }, sums.values);
        expected.add("dweights", dweights);
        expected.add("bad_index", [f64::from(indices.iter().any(is_bad))]);
        let unused = inputs
            .get("kept")
            .and_then(|it| it.get(expected.get("kept").len()..));
        expected.add("kept", unused.unwrap_or_default().iter().copied());
        expected
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table, self);
    }
}

struct Layer<'a> {
    case: &'a Case,
    inputs: &'a Inputs,
    layout: ExpertLayout,
    activation: Activation,
    gates: usize,
    choices: usize,
}

/// The choices that fell on an expert, and the first of its slots.
struct Expert {
    index: usize,
    entries: Vec<usize>,
    first_slot: usize,
}

impl<'a> Layer<'a> {
    fn new(pass: Pass, case: &'a Case, inputs: &'a Inputs) -> Self {
        let (layout, activation) = pass.settings(case);
        let (gates, choices) = (pass.gates(case), case.shape("weights").columns);
        Self {
            case,
            inputs,
            layout,
            activation,
            gates,
            choices,
        }
    }

    fn experts(&self) -> impl Iterator<Item = Expert> {
        let indices = &self.inputs.values["indices"];
        (0..self.layout.experts).scan(0, |next, index| {
            let entries = (0..indices.len()).filter(|&entry| indices[entry] == index as f64);
            let (entries, first_slot) = (Vec::from_iter(entries), *next);
            *next += entries.len().next_multiple_of(self.layout.step() as usize);
            Some(Expert {
                index,
                entries,
                first_slot,
            })
        })
    }

    /// An expert's share of a bias or of a stack.
    fn share(&self, role: Role, expert: &Expert) -> Option<&[f64]> {
        let all = self.inputs.get(role)?;
        all.chunks(all.len() / self.layout.experts)
            .nth(expert.index)
    }

    /// 2I x H or H x I, however it is stored.
    fn weight(&self, role: Role, expert: &Expert) -> Dense<f64> {
        let shape = self.case.shape(role);
        let size = [shape.rows / self.layout.experts, shape.columns];
        let values = self.share(role, expert).unwrap_or_default().to_vec();
        Dense { size, values }.transposed_if(self.layout.transposed)
    }

    /// The row of each of its tokens.
    fn gathered(&self, role: Role, expert: &Expert) -> Dense<f64> {
        let (all, width) = (&self.inputs.values[role], self.case.columns);
        let at = |slot: usize, at| all[expert.entries[slot] / self.choices * width + at];
        Dense::from_fn([expert.entries.len(), width], at)
    }

    fn weighted(&self, rows: &Dense, expert: &Expert) -> Dense {
        let weights = &self.inputs.values["weights"];
        Dense::from_fn(rows.size, |slot, at| {
            rows.at(slot, at) * weights[expert.entries[slot]]
        })
    }

    /// Where a column of `gate_up`'s product goes, if the gates are put first.
    fn sorted(&self, column: usize) -> usize {
        match self.layout.interleaved {
            true => column % 2 * self.gates + column / 2,
            false => column,
        }
    }

    /// `left · rightᵀ + bias`.
    fn times<T: Copy + Into<Approx>>(
        &self,
        left: &Dense<T>,
        right: &Dense<f64>,
        bias: Option<&[f64]>,
    ) -> Dense {
        match self.layout.fp8 {
            true => {
                Scaled::of(left, Scaling::Rows).times(&Scaled::of(right, Scaling::Blocks), bias)
            }
            false => left.times(right, bias),
        }
    }

    /// `oneᵀ · other`, or if it `is_swapped`, `otherᵀ · one`.
    fn over_slots(&self, one: &Dense, other: &Dense<f64>, is_swapped: bool) -> Dense {
        let (one, other) = (one.transposed(), other.transposed());
        match self.layout.fp8 && is_swapped {
            true => {
                Scaled::of(&other, Scaling::Rows).times(&Scaled::of(&one, Scaling::Blocks), None)
            }
            false => self.times(&one, &other, None).transposed_if(is_swapped),
        }
    }

    /// The gates or the ups of an expert's slots, from what is kept.
    fn side<T: Copy>(&self, kept: &Dense<T>, first: [usize; 2], slots: usize) -> Dense<T> {
        let ([slot, side], is_interleaved) = (first, self.layout.fp8 && self.layout.interleaved);
        let column = |at| {
            if is_interleaved {
                2 * at + side
            } else {
                side * self.gates + at
            }
        };
        Dense::from_fn([slots, self.gates], |row, at| {
            kept.at(slot + row, column(at))
        })
    }

    /// What is kept of an expert's slots, with the padding's.
    fn sides(&self, expert: &Expert) -> Dense {
        let x = self.gathered("x", expert);
        let padding = [
            x.size[0].next_multiple_of(self.layout.step() as usize) - x.size[0],
            x.size[1],
        ];
        let x = x.joined(Some(Dense::from_fn(padding, |_, _| 0.0)), 0);
        let sums = self.times(
            &x,
            &self.weight("gate_up", expert),
            self.share("gate_up_bias", expert),
        );
        let mut order = Vec::from_iter(0..2 * self.gates);
        if !self.layout.fp8 {
            order.sort_by_key(|&column| self.sorted(column));
        }
        Dense::from_fn(sums.size, |slot, at| sums.at(slot, order[at])).rounded_to(self.case.dtype)
    }

    fn forward(&self, expert: &Expert, expected: &mut Expected) -> Dense {
        let (sides, dtype) = (self.sides(expert), self.case.dtype);
        let [gates, ups] = [0, 1].map(|side| self.side(&sides, [0, side], expert.entries.len()));
        expected.add("kept", sides.values);
        let product = gated(self.activation, &gates, &ups).rounded_to(dtype);
        let rows = self.times(
            &product,
            &self.weight("down", expert),
            self.share("down_bias", expert),
        );
        self.weighted(&rows.rounded_to(dtype), expert)
    }

    fn backward(&self, expert: &Expert, expected: &mut Expected) -> (Dense, Vec<Approx>) {
        let (dtype, size) = (self.case.dtype, [expert.entries.len(), self.gates]);
        let kept = self.inputs.matrix(self.case, "kept");
        let sides = [0, 1].map(|side| self.side(&kept, [expert.first_slot, side], size[0]));
        let [x, dy] = ["x", "dy"].map(|role| self.gathered(role, expert));
        let dproduct = self
            .times(&dy, &self.weight("down", expert).transposed(), None)
            .rounded_to(dtype);
        let [dgates, dups, product] = ungated(self.activation, sides.each_ref(), &dproduct);
        let dots = (0..size[0]).map(|slot| {
            let through_gates = product.row(slot).iter().zip(dproduct.row(slot));
            let bias = self.share("down_bias", expert).unwrap_or_default();
            let through_bias = bias
                .iter()
                .zip(dy.row(slot))
                .map(|(one, other)| (one * other).into());
            Sum::of(
                through_gates
                    .map(|(&one, &other)| one * other)
                    .chain(through_bias),
            )
        });

        let dsides = dgates.joined(Some(dups), 1);
        let dsides = Dense::from_fn(dsides.size, |slot, at| dsides.at(slot, self.sorted(at)));
        let [dsides, product] =
            [&dsides, &product].map(|it| self.weighted(it, expert).rounded_to(dtype));
        for (role, rows) in [
            ("dgate_up_bias", &dsides),
            ("ddown_bias", &self.weighted(&dy.map(Approx::exact), expert)),
        ] {
            let sum = |at| Sum::of((0..size[0]).map(|slot| rows.at(slot, at)));
            expected.add(role, (0..rows.size[1]).map(sum));
        }
        let is_transposed = self.layout.transposed;
        expected.add(
            "dgate_up",
            self.over_slots(&dsides, &x, is_transposed).values,
        );
        expected.add(
            "ddown",
            self.over_slots(&product, &dy, !is_transposed).values,
        );
        let dx = self.times(&dsides, &self.weight("gate_up", expert).transposed(), None);
        (dx.rounded_to(dtype), dots.collect())
    }
}
