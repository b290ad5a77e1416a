//! The spec of a norm's forward.

use super::{
    EPS, NormDefinition, benchmarks, cases,
    fp8::{self, Quantizing},
    random_weighting,
    reference::add_residual,
};
use crate::{
    DType::{self, *},
    Norm, Schedule,
    raw::NormForward,
    spec::{
        Call, Case, Dice, Expected, Inputs, Role, Roles, Routes, Spec, Table, Total, Values,
        benchmark::Benchmark, reference::Approx,
    },
};

pub struct Forward(pub Norm);

impl Spec for Forward {
    fn name(&self) -> &'static str {
        match self.0 {
            Norm::Rms => "rms-fwd",
            Norm::Layer => "layer-fwd",
        }
    }

    fn blank(&self) -> Call {
        Box::new(NormForward::new(
            self.0,
            Case::PLACEHOLDER,
            Case::PLACEHOLDER,
            EPS,
        ))
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let settings: &NormForward = case.settings();
        let definition = NormDefinition {
            weight: inputs.get("weight"),
            weight_offset: settings.weight_offset,
            bias: inputs.get("bias"),
            rounding: settings.rounding,
            ..NormDefinition::new(self.0, case.dtype, settings.eps)
        };
        let scale = inputs.get("scale").map(|scale| scale[0]);
        let mut amax = inputs.get("amax").map(|amax| Approx::exact(amax[0]));
        let mut expected = Expected::default();
        for &row in &inputs.rows {
            let mut x = source_row(inputs, row);
            if let Some(residual) = inputs.row("residual", row) {
                let rounded_as = if case.has("sum") { "sum" } else { "x" };
                x = add_residual(&x, residual, case.shape(rounded_as).dtype);
                expected.add("sum", x.iter().copied());
            }
            let result = definition.forward(&x);
            expected.add("mean", [result.mean]);
            expected.add("rstd", [result.rstd]);
            amax = amax.map(|amax| fp8::amax(amax, &result.y));
            if case.has("row_scale_inv") {
                let scale_inv = fp8::row_scale_inv(case.shape("y").dtype, &result.y);
                expected.add("row_scale_inv", [scale_inv]);
                expected.add("y", result.y.into_iter().map(|y| y / scale_inv));
            } else {
                let scaled = |y| scale.map_or(y, |scale| y * scale);
                expected.add("y", result.y.into_iter().map(scaled));
            }
        }
        if case.has("block_scale_inv") {
            fp8::expect_blocks(&mut expected, case, settings.power_of_two);
        }
        expected.add("amax", amax);
        expected.add("scale_inv", scale.map(|scale| Approx::exact(1.0) / scale));
        expected
    }

    fn roles(&self) -> Roles {
        Roles {
            needed: &[],
            usual: match self.0 {
                Norm::Rms => &["weight", "rstd"],
                Norm::Layer => &["weight", "bias", "mean", "rstd"],
            },
            unusual: &["bias", "residual", "sum"],
        }
    }

    fn routes(&self) -> Routes {
        Routes::Scheduled
    }

    fn size_of(&self, case: &Case, _: Role) -> (usize, usize) {
        fp8::block_scales_size(case)
    }

    fn draw(&self, role: Role, dice: &mut Dice) -> Option<(f64, f64)> {
        match role {
            "amax" => Some((0.25, 0.25)),
            // The larger of these saturate E4M3.
            "scale" => Some((dice.between(-1.0, 8.0).exp2(), 0.0)),
            _ => None,
        }
    }

    fn cases(&'static self, table: &mut Table) {
        cases::of_forward(table, self.0);
    }

    fn randomise(&self, mut case: Case, dice: &mut Dice, is_plain: bool) -> Case {
        if case.has("sum") {
            case = case.with(&["residual"]);
        }
        if dice.one_in(4) {
            let fp8 = dice.pick(&[E4M3, E4M3, E5M2]);
            case = match dice.one_in(3) {
                _ if case.columns.is_multiple_of(128) => case.quantized_by_block(fp8),
                true => case.quantized_by_row(fp8),
                false => case.quantized(fp8),
            };
            case = case.with(dice.pick(&[&[][..], &["transposed"]]));
        }
        if is_plain {
            return case;
        }
        if dice.one_in(8) {
            let source_rows = dice.size_up_to(2 * case.rows);
            case = indexed(case, dice.pick(&[I32, I64]), source_rows);
        }
        let eps = dice.pick(&[1e-6, 1e-5, 0.25]);
        random_weighting(case, dice).setting(|it: &mut NormForward| it.eps = eps)
    }

    fn side_calls(&self, usual: &Case) -> Vec<(&'static str, Case)> {
        let transposed = usual.clone().quantized(E4M3).with(&["transposed"]);
        Vec::from_iter((self.0 == Norm::Rms).then_some(("fp8-transposed", transposed)))
    }

    fn among_zeros(&self, usual: Case) -> Vec<Case> {
        if self.0 == Norm::Layer {
            return vec![usual.holding("bias", 0.0)];
        }
        let last_row = usual.rows - 1;
        let ending =
            |last: f64| Values::new(move |row, _| if row == last_row { last } else { 1.0 });
        let ones = usual
            .clone()
            .holding("weight", 1.0)
            .holding("x", ending(-2.0));
        vec![
            ones.giving_exactly("y", ending(-1.0)),
            usual.clone().scheduled(Schedule::Tiled),
            usual.clone().scheduled(Schedule::Gather),
            usual.clone().scheduled(Schedule::Persistent),
            usual.quantized(E4M3).with(&["transposed"]),
        ]
    }

    fn total(&self, role: Role, _: &Case, _: &Inputs, _: &Inputs) -> Total {
        match role {
            // A benchmark's scale is 1.
            "amax" => Total::LargestOf("y"),
            _ => Total::SameOnAnyRows,
        }
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        match self.0 {
            Norm::Rms => benchmarks::OF_RMS_NORM,
            Norm::Layer => benchmarks::OF_LAYER_NORM,
        }
    }
}

/// Picks the rows from an x of `source_rows`.
pub fn indexed(case: Case, dtype: DType, source_rows: usize) -> Case {
    (case.typed("row_indices", dtype)).set(|it| it.source_rows = Some(source_rows))
}

/// The row of x that goes with `row` of the other operands.
fn source_row(inputs: &Inputs, row: usize) -> Vec<f64> {
    let found = match inputs.get("row_indices").map(|all| all[row]) {
        None => inputs.row("x", row),
        Some(index) if index < 0.0 => None,
        Some(index) => inputs.values["x"]
            .chunks(inputs.columns)
            .nth(index as usize),
    };
    found.map_or_else(|| vec![f64::NAN; inputs.columns], <[f64]>::to_vec)
}
