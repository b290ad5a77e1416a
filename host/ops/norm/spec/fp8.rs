//! The scales of an FP8 output. The output itself is `y * scale`, or `y` over its row's or its block's.

use crate::{
    DType,
    ops::block_scales,
    spec::{
        Case, Expected, FLOATS, Size, Table,
        reference::{Approx, round},
        transpose,
    },
};

const SMALLEST_ROW_SCALE_INV: f64 = 1e-20_f32 as f64;
const SMALLEST_BLOCK_AMAX: f64 = 1e-4_f32 as f64;
const BLOCK: usize = 128;

/// The ways in which a forward's y may be FP8.
pub trait Quantizing {
    /// With one scale, as TransformerEngine has it.
    fn quantized(self, fp8: DType) -> Self;
    /// With a scale for each row.
    fn quantized_by_row(self, fp8: DType) -> Self;
    /// With one for each block of 128 columns.
    fn quantized_by_block(self, fp8: DType) -> Self;
}

impl Quantizing for Case {
    fn quantized(self, fp8: DType) -> Self {
        self.typed("y", fp8).with(&["scale", "scale_inv", "amax"])
    }

    fn quantized_by_row(self, fp8: DType) -> Self {
        self.typed("y", fp8).with(&["row_scale_inv"])
    }

    fn quantized_by_block(self, fp8: DType) -> Self {
        self.typed("y", fp8).with(&["block_scale_inv"])
    }
}

/// The largest finite value of an FP8 type.
fn fp8_max(dtype: DType) -> f64 {
    round(dtype, f32::MAX.into())
}

/// The greater of `previous` and every `|y|` that is not NaN.
pub fn amax(previous: Approx, y: &[Approx]) -> Approx {
    let (mut low, mut high) = (0.0_f64, 0.0_f64);
    for term in y.iter().chain([&previous]) {
        low = low.max(term.value.abs() - term.error);
        high = high.max(term.value.abs() + term.error);
    }
    Approx::between(low, high)
}

/// The dynamic scale of the row `y`.
pub fn row_scale_inv(dtype: DType, y: &[Approx]) -> Approx {
    let unbounded = amax(Approx::exact(0.0), y) / fp8_max(dtype);
    amax(Approx::exact(SMALLEST_ROW_SCALE_INV), &[unbounded])
}

pub fn block_scales_size(case: &Case) -> (usize, usize) {
    (1, block_scales::count(case.rows, case.columns))
}

/// Divides the expected `y` by the scales of its blocks, and adds those.
pub fn expect_blocks(expected: &mut Expected, case: &Case, power_of_two: bool) {
    let (largest, mut scales) = (fp8_max(case.shape("y").dtype), Vec::new());
    for block in expected.take("y").chunks(BLOCK) {
        let mut scale_inv = amax(Approx::exact(SMALLEST_BLOCK_AMAX), block) / largest;
        // Next to a power of two, either is right.
        let ends = [-1.0, 1.0].map(|sign| {
            (scale_inv.value + sign * scale_inv.error)
                .log2()
                .ceil()
                .exp2()
        });
        if power_of_two {
            scale_inv = Approx::between(ends[0], ends[1]);
        }
        let scaled = |&y: &Approx| match power_of_two && ends[0] != ends[1] && !y.value.is_nan() {
            true => Approx::computed(
                0.75 * y.value / ends[0],
                (y.value.abs() / 4.0 + y.error) / ends[0],
                2.0,
            ),
            false => y / scale_inv,
        };
        expected.add("y", block.iter().map(scaled));
        scales.push(scale_inv);
    }
    let across = case.columns / BLOCK;
    scales.resize(
        scales.len().next_multiple_of(4 * across),
        Approx::exact(1.0),
    );
    expected.add("block_scale_inv", transpose(&scales, across));
}

/// Adds a call with a scale for each block: on every plan, with every padding, and off its alignment.
pub fn add_block_cases(table: &mut Table, name: &str, make: impl Fn(DType, usize, usize) -> Case) {
    for dtype in FLOATS {
        let case = make(dtype, 5, 896);
        for case in table.take_routes(&case, &case.kind.routes().spelt_out()) {
            table.add(Size::Small, &format!("common/blocks-{name}"), case);
        }
    }
    table.add_across(
        &format!("shape/blocks-{name}"),
        &FLOATS,
        &[128, 384, 640, 7168, 65_664],
        |dtype, columns| make(dtype, columns / BLOCK % 4 + columns % 3, columns),
    );
    table.add_across(
        &format!("layout/blocks-{name}"),
        &FLOATS,
        &[256],
        |dtype, columns| {
            let case = make(dtype, 9, columns);
            let (input, output) = case.kind.input_and_output();
            case.shifted(input, 3).shifted(output, 1)
        },
    );
}
