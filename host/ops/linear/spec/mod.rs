//! A product's reference and benchmarks.

mod cases;

use super::raw::Linear;
use crate::spec::{
    Call, Case, Dice, Expected, Inputs, Kind, Role, Spec, Table,
    benchmark::{Benchmark, Calls, Setting},
    reference::Approx,
    transpose,
};
use rowfuse_runtime::DType;

pub static KINDS: &[Kind] = &[&Product];

/// Whether `x` and `weight` are transposed.
type Layout = [bool; 2];

const FORWARD: Layout = [false, false];
const INPUT_GRADIENT: Layout = [false, true];
const WEIGHT_GRADIENT: Layout = [true, true];

/// The K of a case that gives none.
const USUAL_DEPTH: usize = 136;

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
        let (settings, x) = (case.settings::<Linear>(), case.shape("x"));
        let (depth, [down, along]) = match settings.transposed_x {
            true => (x.rows, [1, x.columns]),
            false => (x.columns, [x.columns, 1]),
        };
        let transposed =
            (settings.transposed_weight).then(|| transpose(&inputs.values["weight"], case.columns));
        let weight = transposed.as_ref().unwrap_or(&inputs.values["weight"]);

        let mut expected = Expected::default();
        for &row in &inputs.rows {
            let x = Vec::from_iter((0..depth).map(|k| inputs.values["x"][row * down + k * along]));
            let terms = [inputs.get("bias"), inputs.row("y", row)];
            let sums = (0..case.columns).map(|column| {
                let terms = terms.iter().flatten().map(|term| term[column]);
                terms.fold(dot(&x, &weight[column * depth..]), |sum, term| sum + term)
            });
            expected.add("y", sums);
        }
        expected
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table);
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        &BENCHMARKS
    }
}

/// A tensor core adds 16 exact products to its sum at a time. It cuts off what does not fit, so the
/// errors of those steps need not cancel.
fn dot(one: &[f64], other: &[f64]) -> Approx {
    let (mut sum, mut magnitudes) = (0.0_f64, 0.0);
    for (one, other) in one.chunks(16).zip(other.chunks(16)) {
        let before = sum.abs();
        let mut terms = 0.0;
        for product in one.iter().zip(other).map(|(one, other)| one * other) {
            (sum, terms) = (sum + product, terms + product.abs());
        }
        magnitudes += before + terms;
    }
    Approx::computed(sum, 4.0 * f64::from(f32::EPSILON) * magnitudes, 1.0)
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
