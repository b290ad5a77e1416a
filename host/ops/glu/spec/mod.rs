//! The gated linear units' reference, cases and benchmarks.

mod cases;
mod reference;

pub use reference::{factors, silu};

use super::raw::{Glu, GluBackward};
use crate::{
    Activation::{self, *},
    DType::E4M3,
    ops::norm::spec::fp8::{Quantizing, block_scales_size, expect_blocks},
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Spec, Table,
        benchmark::{Benchmark, Calls, Quant, Setting},
    },
};

pub static KINDS: &[Kind] = &[FORWARD, BACKWARD];

const FORWARD: Kind = &Unit { is_backward: false };
const BACKWARD: Kind = &Unit { is_backward: true };
pub const ACTIVATIONS: [Activation; 4] = [Silu, Gelu, GeluTanh, Clamped { limit: 1.5 }];

static BENCHMARKS: [Benchmark; 2] = [
    Benchmark::forward("glu", &["glu"], |setting| {
        let case = setting.usual(FORWARD);
        Calls::of(match setting.quant {
            Quant::Fp8Block => case.quantized_by_block(E4M3),
            _ => case,
        })
    }),
    Benchmark::backward("glu_bwd", &["glu"], |setting: &Setting| {
        Calls::of(setting.usual(BACKWARD))
    }),
];

struct Unit {
    is_backward: bool,
}

impl Spec for Unit {
    fn name(&self) -> &'static str {
        if self.is_backward {
            "glu-bwd"
        } else {
            "glu-fwd"
        }
    }

    fn blank(&self) -> Call {
        let it = Case::PLACEHOLDER;
        match self.is_backward {
            true => Box::new(GluBackward::new(Silu, it, it, it, it, it)),
            false => Box::new(Glu::new(Silu, it, it, it)),
        }
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let activation = match self.is_backward {
            true => case.settings::<GluBackward>().activation,
            false => case.settings::<Glu>().activation,
        };
        let mut expected = Expected::default();
        for (at, (&gate, &up)) in inputs.values["gate"]
            .iter()
            .zip(&inputs.values["up"])
            .enumerate()
        {
            let [[gate, gate_slope], [up, up_slope]] = factors(activation, gate, up);
            expected.add(if self.is_backward { "product" } else { "y" }, [gate * up]);
            if let Some(dy) = inputs.get("dy") {
                expected.add("dgate", [up * dy[at] * gate_slope]);
                expected.add("dup", [gate * dy[at] * up_slope]);
            }
        }
        if case.has("block_scale_inv") {
            expect_blocks(&mut expected, case, case.settings::<Glu>().power_of_two);
        }
        expected
    }

    fn roles(&self) -> Roles {
        Roles {
            unusual: if self.is_backward { &["product"] } else { &[] },
            ..Roles::default()
        }
    }

    fn size_of(&self, case: &Case, _: Role) -> (usize, usize) {
        block_scales_size(case)
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table, self);
    }

    fn randomise(&self, case: Case, dice: &mut Dice, _: bool) -> Case {
        activated(case, dice.pick(&ACTIVATIONS))
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        std::slice::from_ref(&BENCHMARKS[usize::from(self.is_backward)])
    }
}

fn activated(case: Case, activation: Activation) -> Case {
    match case.has("dy") {
        true => case.setting(|it: &mut GluBackward| it.activation = activation),
        false => case.setting(|it: &mut Glu| it.activation = activation),
    }
}
