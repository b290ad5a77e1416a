//! A product's reference and benchmarks.

mod cases;
mod joined;

use super::raw::Linear;
use crate::spec::{
    Call, Case, Dice, Expected, Inputs, Kind, Role, Spec, Table,
    benchmark::{Benchmark, Calls, Setting},
    reference::Dense,
};
pub use joined::in_parts;
use rowfuse_runtime::DType;

pub static KINDS: &[Kind] = &[&Product];

/// Whether `x` and `weight` are transposed.
type Layout = [bool; 2];

const FORWARD: Layout = [false, false];
const INPUT_GRADIENT: Layout = [false, true];
const WEIGHT_GRADIENT: Layout = [true, true];

/// The K of a case that gives none.
const USUAL_DEPTH: usize = 136;

const XS: [Role; 3] = ["x", "second_x", "third_x"];
const WEIGHTS: [Role; 3] = ["weight", "second_weight", "third_weight"];
const YS: [Role; 3] = ["y", "second_y", "third_y"];

struct Product;

/// A call of M x N x K on dense operands.
fn product(dtype: DType, [m, n, k]: [usize; 3], layout: Layout) -> Case {
    let mut case = Case::new(&Product, dtype, m, n)
        .setting(|it: &mut Linear| [it.transposed_x, it.transposed_weight] = layout);
    for (role, len, is_transposed) in [("x", m, layout[0]), ("weight", n, layout[1])] {
        let (rows, columns) = if is_transposed { (k, len) } else { (len, k) };
        case = case.sized(role, rows, columns);
    }
    case
}

impl Spec for Product {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn is_by_rows(&self) -> bool {
        false
    }

    fn blank(&self) -> Call {
        Box::new(Linear::new(
            Case::PLACEHOLDER,
            Case::PLACEHOLDER,
            Case::PLACEHOLDER,
        ))
    }

    fn size_of(&self, case: &Case, role: Role) -> (usize, usize) {
        (
            if role == "x" { case.rows } else { case.columns },
            USUAL_DEPTH,
        )
    }

    /// Around 0, so that no sum overflows f16.
    fn draw(&self, _: Role, dice: &mut Dice) -> Option<(f64, f64)> {
        Some((0.0, dice.between(0.5, 2.0)))
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let Linear {
            transposed_x,
            transposed_weight,
            ..
        } = *case.settings();
        let factor = |parts: [Role; 3], axis, low, is_transposed| {
            let low = case
                .has(low)
                .then(|| inputs.matrix(case, low).transposed_if(is_transposed));
            inputs
                .joined(case, &parts, axis)
                .transposed_if(is_transposed)
                .joined(low, 1)
        };
        let x = factor(XS, 1, "low_x", transposed_x).picked(&inputs.rows);
        let mut sums = x.times(
            &factor(WEIGHTS, 0, "low_weight", transposed_weight),
            inputs.get("bias"),
        );
        if let Some(addend) = inputs.get("y").or(inputs.get("residual")) {
            sums = Dense::from_fn(sums.size, |row, at| {
                sums.at(row, at) + addend[row * case.columns + at]
            });
        }

        let mut expected = Expected::default();
        expected.add_parts(case, &YS, usize::from(!transposed_x), &sums);
        expected
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table);
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        &BENCHMARKS
    }
}

/// The three products of a layer with M rows, N outputs and K inputs.
static BENCHMARKS: [Benchmark; 3] = {
    fn calls(setting: &Setting, size: [usize; 3], layout: Layout) -> Calls {
        Calls::of(product(setting.dtype, size, layout))
    }
    const FAMILY: &[&str] = &["linear"];
    [
        Benchmark::forward("linear", FAMILY, |it| {
            calls(it, [it.rows, it.columns, it.depth], FORWARD)
        })
        .product(),
        Benchmark::backward("linear_dx", FAMILY, |it| {
            calls(it, [it.rows, it.depth, it.columns], INPUT_GRADIENT)
        })
        .product(),
        Benchmark::backward("linear_dw", FAMILY, |it| {
            calls(it, [it.columns, it.depth, it.rows], WEIGHT_GRADIENT)
        })
        .product(),
    ]
};
