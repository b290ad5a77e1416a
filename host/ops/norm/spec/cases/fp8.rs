//! FP8 outputs: the inputs on which they go wrong, their layouts and their transposes.

use super::hard::unit;
use crate::{
    DType::{self, *},
    Norm::*,
    Schedule::Tiled,
    ops::norm::spec::{
        forward,
        fp8::{Quantizing, add_block_cases},
    },
    raw::NormForward,
    spec::{
        ALIGNED, Case, FLOATS, PlanChoice::Transposing, Size, Strides, Table, Values,
        reference::decode_one,
    },
};

const TRANSPOSED: &[(usize, usize)] = &[
    (1, 1),
    (1, 300),
    (300, 1),
    (31, 33),
    (128, 128),
    (144, 272),
    (129, 257),
    (193, 32),
    (449, 48),
    (472, 16),
    (528, 16),
    (1024, 2048),
    (2051, 1027),
    (48, 40_000),
];

pub fn add(table: &mut Table) {
    hard_values(table);
    blocks(table);
    layouts(table);
    fused_transposes(table);
    for &(rows, columns) in TRANSPOSED {
        let case = Case::usual(forward(Rms), Bf16, rows, columns);
        for case in table.schedules(&case.quantized(E4M3).with(&["transposed"])) {
            table.add(Size::Medium, "shape/transposed", case);
        }
    }
}

fn hard_values(table: &mut Table) {
    table.add_hard("nan-to-fp8", 2, |dtype, columns| {
        unit(Rms, dtype, columns)
            .quantized(E4M3)
            .holding("x", [[f64::NAN, 1.0], [1.0, 1.0]])
            .holding("scale", 1.0)
            .holding("amax", 0.0)
            .giving_exactly("y", [[f64::NAN], [1.0]])
            .giving("amax", 1.0)
    });
    for (fp8, largest) in [(E4M3, 448.0), (E5M2, 57344.0)] {
        table.add_hard(&format!("overflow-{fp8}"), 4, |dtype, columns| {
            let scale = 2.0 * largest / 448.0;
            unit(Rms, dtype, columns)
                .quantized(fp8)
                .holding("x", 1.0)
                .holding("weight", [224.0, 256.0, -1000.0, 0.5])
                .holding("scale", scale)
                .giving_exactly("y", [largest, largest, -largest, 0.5 * scale])
                .giving("amax", 1000.0)
                .giving_exactly("scale_inv", 1.0 / scale)
        });
        every_conversion(table, fp8);
    }
    table.add_hard("zero-row-scale", 2, |dtype, columns| {
        unit(Rms, dtype, columns)
            .setting(|it: &mut NormForward| it.eps = 1e-6)
            .quantized_by_row(E4M3)
            .holding("x", 0.0)
            .giving_exactly("y", 0.0)
            .giving_exactly("row_scale_inv", 1e-20)
    });
    table.add_aligned_and_ragged("hard/zero-row-and-tiny-eps", |dtype, columns| {
        unit(Rms, dtype, columns)
            .setting(|it: &mut NormForward| it.eps = 8e-38)
            .quantized_by_row(E4M3)
            .holding("x", 0.0)
            .giving_exactly("y", 0.0)
    });
    table.add_aligned_and_ragged("hard/amax-is-kept", |dtype, columns| {
        unit(Rms, dtype, columns)
            .quantized(E4M3)
            .holding("amax", 5000.0)
            .giving_exactly("amax", 5000.0)
    });
}

fn blocks(table: &mut Table) {
    for norm in [Rms, Layer] {
        let usual = |dtype, rows, columns| {
            Case::usual(forward(norm), dtype, rows, columns).quantized_by_block(E4M3)
        };
        add_block_cases(table, "usual", usual);
        add_block_cases(table, "residual", |dtype, rows, columns| {
            let case = usual(dtype, rows, columns).with(&["residual", "sum"]);
            case.setting(|it: &mut NormForward| it.power_of_two = true)
        });
    }
    for power_of_two in [false, true] {
        let ones = |dtype, columns| {
            (unit(Rms, dtype, columns).quantized_by_block(E4M3))
                .setting(|it: &mut NormForward| it.power_of_two = power_of_two)
                .holding("x", 1.0)
        };
        let mut add = |name: &str, make: &dyn Fn(DType, usize) -> Case| {
            table.add_across(
                &format!("hard/{name}-{power_of_two}"),
                &FLOATS,
                &[256, 4096],
                make,
            )
        };
        add("padding-of-block-scales", &|dtype, columns| {
            (ones(dtype, columns).holding("weight", 448.0))
                .giving_exactly("y", 448.0)
                .giving_exactly("block_scale_inv", 1.0)
        });
        let least = if power_of_two {
            2f64.powi(-22)
        } else {
            1e-4 / 448.0
        };
        add("zero-block", &|dtype, columns| {
            (ones(dtype, columns).holding("weight", 0.0))
                .giving_exactly("y", 0.0)
                .giving("block_scale_inv", [least, least, least, 1.0])
        });
        add("nan-in-a-block", &|dtype, columns| {
            (ones(dtype, columns).holding("weight", [f64::NAN, -896.0]))
                .giving_exactly("y", [f64::NAN, -448.0])
                .giving_exactly("block_scale_inv", [2.0, 2.0, 2.0, 1.0])
        });
    }
}

/// A row of ones has an rstd of exactly 1, so the weights reach the conversion as they are.
fn every_conversion(table: &mut Table, fp8: DType) {
    for dtype in [F16, Bf16, F32] {
        let values = Values::new(move |_, at| match dtype {
            // The f32 next to each bf16, which includes those on both sides of every tie.
            F32 => {
                f32::from_bits(((at as u32 / 2) << 16).wrapping_add([1, u32::MAX][at % 2])).into()
            }
            _ => decode_one(dtype, &(at as u16).to_ne_bytes()),
        });
        let case = unit(Rms, dtype, if dtype == F32 { 1 << 17 } else { 1 << 16 })
            .set(|case| case.rows = 1)
            .typed("y", fp8)
            .holding("x", 1.0)
            .holding("scale", 1.0)
            .holding("weight", values.clone())
            .giving_exactly("y", values);
        table.add(Size::Medium, &format!("hard/every-value-to-{fp8}"), case);
    }
}

fn layouts(table: &mut Table) {
    let quantized = |dtype, rows, columns| {
        let case = Case::usual(forward(Rms), dtype, rows, columns);
        case.quantized(E4M3).with(&["transposed"])
    };
    for role in ["x", "y", "transposed"] {
        for shift in [1, 2, 4, 8] {
            let group = format!("layout/fp8-{role}-shifted-by-{shift}");
            table.add_across(&group, &FLOATS, &[48], |dtype, columns| {
                quantized(dtype, 16, columns).shifted(role, shift)
            });
        }
        for stride in [64, 56, 51, -48] {
            let group = format!("layout/fp8-{role}-stride-{stride}");
            table.add_across(&group, &FLOATS, &[48], |dtype, columns| {
                quantized(dtype, 16, columns).laid_out(role, Strides::rows(stride))
            });
        }
    }
    table.add_aligned_and_ragged("layout/fp8-slabs", |dtype, columns| {
        let heads = Strides::default().slabs(3, 9 * columns as i64);
        quantized(dtype, 6, columns)
            .laid_out("x", heads)
            .laid_out("y", heads)
    });
}

/// Half a band, and several with half of the last, in rows that do and do not fill their teams.
fn fused_transposes(table: &mut Table) {
    for dtype in [F16, Bf16] {
        for (rows, columns) in [(16, 8), (16, 128), (48, ALIGNED), (112, 512)] {
            let kind = forward(Rms);
            let usual = Case::usual(kind, dtype, rows, columns).quantized(E4M3);
            let residual = Case::usual(kind, dtype, rows, columns)
                .with(&["residual", "sum"])
                .quantized_by_row(E5M2);
            for (name, case) in [("usual", usual), ("residual", residual)] {
                let group = format!("common/fused-transpose/{name}");
                let routes = [
                    (Tiled, Transposing(2)),
                    (Tiled, Transposing(4)),
                    (Tiled, Transposing(8)),
                ];
                let whole_sectors = Strides::rows(rows as i64 + 16);
                for case in table.take_routes(&case.laid_out("transposed", whole_sectors), &routes)
                {
                    table.add(Size::Small, &group, case);
                }
            }
        }
    }
}
