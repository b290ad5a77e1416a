//! The references of a product in FP8 and of its casts.

mod cases;

use super::{
    raw::{CastFp8, GluBackwardFp8, LinearFp8},
    safe::Scaling::{self, Blocks, Rows},
};
use crate::{
    Activation::Silu,
    ops::linear_glu::spec::{gated, ungated},
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Spec, Table,
        reference::{Approx, Dense, Scaled},
    },
};

pub static KINDS: &[Kind] = &[&Fp8::Product, &Fp8::Cast, &Fp8::GluBackward];

const USUAL_DEPTH: usize = 144;
const RANK: usize = 16;
const XS: [Role; 3] = ["x", "second_x", "third_x"];
const YS: [Role; 3] = ["y", "second_y", "third_y"];

#[derive(Clone, Copy, PartialEq)]
enum Fp8 {
    Product,
    Cast,
    GluBackward,
}

impl Fp8 {
    /// For each factor: its values and its scales, its scaling, and the size of what it stands for.
    fn factors(self, case: &Case) -> Vec<([Role; 2], Scaling, [usize; 2])> {
        let (m, n) = (case.rows, case.columns);
        match self {
            Self::Product => {
                let depth = case.operands["x"].size.map_or(USUAL_DEPTH, |it| it.1);
                vec![
                    (["x", "x_scales"], Rows, [m, depth]),
                    (["weight", "weight_scales"], Blocks, [n, depth]),
                ]
            }
            Self::Cast => {
                let it = case.settings::<CastFp8>();
                vec![
                    (["y", "scales"], it.scaling, [m, n]),
                    (
                        ["transposed", "transposed_scales"],
                        it.transposed_scaling,
                        [n, m],
                    ),
                ]
            }
            Self::GluBackward => vec![
                (["both", "both_scales"], Rows, [m, 2 * n]),
                (["transposed", "transposed_scales"], Rows, [2 * n, m]),
                (["product", "product_scales"], Blocks, [n, m]),
            ],
        }
    }

    fn product(self, case: &Case, inputs: &Inputs, expected: &mut Expected) {
        let factors = self.factors(case).into_iter().map(|(roles, scaling, _)| {
            let [values, scales] = roles.map(|role| inputs.matrix(case, role));
            Scaled::given(&values, &scales, scaling)
        });
        let factors = Vec::from_iter(factors);
        let mut sums = factors[0].times(&factors[1], inputs.get("bias"));
        if case.has("low_x") {
            let low =
                (inputs.matrix(case, "low_x")).times(&inputs.matrix(case, "low_weight"), None);
            sums = Dense::from_fn(sums.size, |row, at| sums.at(row, at) + low.at(row, at));
        }
        let axis = usize::from(!case.settings::<LinearFp8>().joined_down);
        expected.add_parts(case, &YS, axis, &sums);
    }
}

impl Spec for Fp8 {
    fn name(&self) -> &'static str {
        match self {
            Self::Product => "linear-fp8",
            Self::Cast => "cast-fp8",
            Self::GluBackward => "glu-bwd-fp8",
        }
    }

    fn is_by_rows(&self) -> bool {
        false
    }

    fn needs_hopper(&self) -> bool {
        true
    }

    fn column_multiple(&self) -> usize {
        if *self == Self::GluBackward { 128 } else { 8 }
    }

    fn blank(&self) -> Call {
        let it = Case::PLACEHOLDER;
        match self {
            Self::Product => Box::new(LinearFp8::new(it, it, it, it, it)),
            Self::Cast => Box::new(CastFp8::new(it)),
            Self::GluBackward => Box::new(GluBackwardFp8::new(Silu, it, it, it, it, it)),
        }
    }

    fn roles(&self) -> Roles {
        let (usual, unusual): (&[_], &[_]) = match self {
            Self::Product => (&[], &["bias", "low_x", "low_weight"]),
            Self::Cast => (&["y", "scales", "transposed", "transposed_scales"], &[]),
            Self::GluBackward => (
                &[
                    "both",
                    "both_scales",
                    "transposed",
                    "transposed_scales",
                    "product",
                    "product_scales",
                ],
                &[],
            ),
        };
        Roles {
            usual,
            unusual,
            needed: &[],
        }
    }

    fn size_of(&self, case: &Case, role: Role) -> (usize, usize) {
        let mut sizes = (self.factors(case).into_iter())
            .flat_map(|(roles, scaling, size)| roles.into_iter().zip(scaling.sizes(size)));
        match (sizes.find(|(own, _)| *own == role), role) {
            (Some((_, size)), _) => size.into(),
            (_, "low_x") => (case.rows, RANK),
            (_, "low_weight") => (case.columns, RANK),
            _ => (case.rows, case.columns),
        }
    }

    fn draw(&self, role: Role, dice: &mut Dice) -> Option<(f64, f64)> {
        match self {
            Self::Product if role.ends_with("scales") => Some((0.5, 0.4)),
            Self::Product => Some((0.0, dice.between(1.0, 4.0))),
            _ => None,
        }
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let mut expected = Expected::default();
        let sources = match self {
            Self::Product => {
                self.product(case, inputs, &mut expected);
                return expected;
            }
            Self::Cast => {
                let it = case.settings::<CastFp8>();
                let mut x = inputs
                    .joined(case, &XS, usize::from(!it.joined_down))
                    .map(Approx::exact);
                if case.has("up") {
                    let up = inputs.matrix(case, "up").map(Approx::exact);
                    x = gated(it.activation, &x, &up).rounded_to(case.dtype);
                }
                vec![x.clone(), x.transposed()]
            }
            Self::GluBackward => {
                let sides = ["gate", "up"].map(|role| inputs.matrix(case, role));
                let dy = inputs.matrix(case, "dy").map(Approx::exact);
                let activation = case.settings::<GluBackwardFp8>().activation;
                let [dgate, dup, product] = ungated(activation, sides.each_ref(), &dy);
                expected.add("dgate", dgate.values.clone());
                expected.add("dup", dup.values.clone());
                let both = dgate.joined(Some(dup), 1).rounded_to(case.dtype);
                vec![
                    both.clone(),
                    both.transposed(),
                    product.rounded_to(case.dtype).transposed(),
                ]
            }
        };
        for (source, (roles, scaling, _)) in sources.iter().zip(self.factors(case)) {
            for (role, stored) in roles
                .into_iter()
                .zip(Scaled::of(source, scaling).stored(scaling))
            {
                expected.add(role, stored.values);
            }
        }
        expected
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table, self);
    }
}
