//! The reference and the cases of the gated products.

use super::raw::{LinearGlu, LinearGluBackward};
use crate::{
    Activation::{self, Silu},
    DType::{self, Bf16, F16},
    ops::glu::spec::{ACTIVATIONS, factors},
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Size, Spec, Strides, Table,
        reference::{Approx, Dense},
    },
};

pub static KINDS: &[Kind] = &[&Gated::Forward, &Gated::Backward];

const USUAL_DEPTH: usize = 72;
const RANK: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Gated {
    Forward,
    Backward,
}

/// The unit on gates and ups that have been rounded. Each is one of the two ends of its range, or so
/// near 0 that the unit is monotonic between them.
pub fn gated(activation: Activation, gates: &Dense, ups: &Dense) -> Dense {
    Dense::from_fn(gates.size, |row, at| {
        let [low, high] = [-1.0, 1.0].map(|side| {
            let [gate, up] = [gates, ups].map(|it| it.at(row, at));
            let [gate, up] = [gate, up].map(|it| it.value + side * it.error);
            factors(activation, gate, up)
        });
        low[0][0].or(high[0][0]) * low[1][0].or(high[1][0])
    })
}

/// The gradients of the gates and of the ups from that of the unit's result, and that result.
pub fn ungated(activation: Activation, [gates, ups]: [&Dense<f64>; 2], dy: &Dense) -> [Dense; 3] {
    let all = Dense::from_fn(gates.size, |row, at| -> [Approx; 3] {
        let [gate, up] = factors(activation, gates.at(row, at), ups.at(row, at));
        let dy = dy.at(row, at);
        [dy * up[0] * gate[1], dy * gate[0] * up[1], gate[0] * up[0]]
    });
    [0, 1, 2].map(|which| all.map(|it| it[which]))
}

impl Spec for Gated {
    fn name(&self) -> &'static str {
        match self {
            Self::Forward => "linear-glu-fwd",
            Self::Backward => "linear-glu-bwd",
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
        let it = Case::PLACEHOLDER;
        match self {
            Self::Forward => Box::new(LinearGlu::new(Silu, it, it, it, it)),
            Self::Backward => Box::new(LinearGluBackward::new(Silu, it, it, it, it, it, it)),
        }
    }

    fn roles(&self) -> Roles {
        let (usual, unusual): (&[_], &[_]) = match self {
            Self::Forward => (
                &["gate", "up"],
                &[
                    "gate_bias",
                    "up_bias",
                    "low_x",
                    "low_gate_weight",
                    "low_up_weight",
                ],
            ),
            Self::Backward => (&["product"], &["low_dy", "low_weight"]),
        };
        Roles {
            usual,
            unusual,
            needed: &[],
        }
    }

    fn size_of(&self, case: &Case, role: Role) -> (usize, usize) {
        match role {
            "x" | "dy" => (case.rows, USUAL_DEPTH),
            "gate_weight" | "up_weight" => (case.columns, case.shape("x").columns),
            "down_weight" => (case.shape("dy").columns, case.columns),
            "low_x" | "low_dy" => (case.rows, RANK),
            "low_weight" => (RANK, case.columns),
            _ => (case.columns, RANK),
        }
    }

    /// So that the gates lie where the activations bend.
    fn draw(&self, role: Role, _: &mut Dice) -> Option<(f64, f64)> {
        Some((0.0, if role.ends_with("weight") { 0.25 } else { 2.0 }))
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let adapted = |role, low, axis| inputs.joined(case, &[role, low], axis);
        let mut expected = Expected::default();
        if *self == Self::Forward {
            let [gates, ups] = [
                ["gate_weight", "low_gate_weight", "gate_bias"],
                ["up_weight", "low_up_weight", "up_bias"],
            ]
            .map(|[weight, low, bias]| {
                let sums =
                    adapted("x", "low_x", 1).times(&adapted(weight, low, 1), inputs.get(bias));
                sums.rounded_to(case.dtype)
            });
            let activation = case.settings::<LinearGlu>().activation;
            expected.add("y", gated(activation, &gates, &ups).values);
            expected.add("gate", gates.values);
            expected.add("up", ups.values);
        } else {
            let weight = adapted("down_weight", "low_weight", 0).transposed();
            let dy = adapted("dy", "low_dy", 1).times(&weight, None);
            let sides = ["gate", "up"].map(|role| inputs.matrix(case, role));
            let activation = case.settings::<LinearGluBackward>().activation;
            let results = ungated(activation, sides.each_ref(), &dy.rounded_to(case.dtype));
            for (role, result) in ["dgate", "dup", "product"].into_iter().zip(results) {
                expected.add(role, result.values);
            }
        }
        expected
    }

    fn cases(&'static self, table: &mut Table) {
        for (dtype, activation) in [Bf16, F16].into_iter().cycle().zip(ACTIVATIONS) {
            let case = self.case(dtype, [21, 72, 72]).with(self.roles().unusual);
            let case = match self {
                Self::Forward => case.setting(|it: &mut LinearGlu| it.activation = activation),
                Self::Backward => {
                    case.setting(|it: &mut LinearGluBackward| it.activation = activation)
                }
            };
            let name = format!("{activation:?}");
            let name = name.split(' ').next().unwrap_or_default();
            table.add(Size::Small, &format!("gated/{name}"), case);
        }
        for size in [[0, 8, 8], [8, 0, 8], [1, 8, 8]] {
            let case = self.case(F16, size);
            let bare = self
                .roles()
                .usual
                .iter()
                .fold(case, |it, role| it.without(role));
            table.add(Size::Medium, "gated/edges", bare);
        }

        // Each warpgroup of the only block takes several turns.
        let mut crowded = self.case(Bf16, [200, 136, 72]);
        crowded.options.sm_margin = table.margin_leaving(1);
        table.add(Size::Small, "gated/many-turns", crowded);
        for (size, level) in [
            ([200, 136, 8], Size::Medium),
            ([1400, 1096, 456], Size::Large),
        ] {
            let mut case = self.case(Bf16, size).with(self.roles().unusual);
            case.options.sm_margin = table.margin_leaving(if level == Size::Large { 6 } else { 2 });
            for (case, _) in table.with_each_plan(&case) {
                table.add(level, "gated/plans", case);
            }
        }

        let case = self.case(Bf16, [21, 72, 72]);
        let padded = |case: Case, role| case.laid_out(role, Strides::rows(160));
        let strided = case.matrices().into_iter().fold(case.clone(), padded);
        table.add(
            Size::Medium,
            "gated/strided",
            strided.clone().beside("up", "gate", 72),
        );
        if *self == Self::Backward {
            let in_place = strided.in_place("dgate", "up").in_place("product", "gate");
            table.add(Size::Medium, "gated/in-place", in_place);
            let zero_gate = (self.case(Bf16, [2, 8, 8]).holding("gate", 0.0))
                .holding("up", [[2.0], [6.0]])
                .holding("dy", 1.0)
                .holding("down_weight", 0.125)
                .giving_exactly("dgate", [[1.0], [3.0]])
                .giving_exactly("dup", 0.0);
            table.add(Size::Medium, "gated/zero-gate", zero_gate);
        }
    }
}

impl Gated {
    fn case(&'static self, dtype: DType, [m, n, k]: [usize; 3]) -> Case {
        let leader = if *self == Self::Forward { "x" } else { "dy" };
        Case::usual(self, dtype, m, n).sized(leader, m, k)
    }
}
