//! Inputs on which FP8 outputs go wrong.

use super::{Size, Table, hard_norms::forward};
use crate::{
    DType::{self, *},
    Norm::*,
    check::{Role::*, Values},
    reference::decode_one,
};

pub fn add(table: &mut Table) {
    table.add_hard("nan-to-fp8", 2, |dtype, columns| {
        forward(Rms, dtype, columns)
            .quantized(E4M3)
            .holding(X, [[f64::NAN, 1.0], [1.0, 1.0]])
            .holding(Scale, 1.0)
            .holding(Amax, 0.0)
            .giving_exactly(Y, [[f64::NAN], [1.0]])
            .giving(Amax, 1.0)
    });
    for (fp8, largest) in [(E4M3, 448.0), (E5M2, 57344.0)] {
        table.add_hard(&format!("overflow-{fp8}"), 4, |dtype, columns| {
            let scale = 2.0 * largest / 448.0;
            forward(Rms, dtype, columns)
                .quantized(fp8)
                .holding(X, 1.0)
                .holding(Weight, [224.0, 256.0, -1000.0, 0.5])
                .holding(Scale, scale)
                .giving_exactly(Y, [largest, largest, -largest, 0.5 * scale])
                .giving(Amax, 1000.0)
                .giving_exactly(ScaleInv, 1.0 / scale)
        });
        every_conversion(table, fp8);
    }
    table.add_hard("zero-row-scale", 2, |dtype, columns| {
        forward(Rms, dtype, columns)
            .set(|case| case.eps = 1e-6)
            .quantized_by_row(E4M3)
            .holding(X, 0.0)
            .giving_exactly(Y, 0.0)
            .giving_exactly(RowScaleInv, 1e-20)
    });
    table.add_aligned_and_ragged("hard/amax-is-kept", |dtype, columns| {
        forward(Rms, dtype, columns)
            .quantized(E4M3)
            .holding(Amax, 5000.0)
            .giving_exactly(Amax, 5000.0)
    });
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
        let case = forward(Rms, dtype, if dtype == F32 { 1 << 17 } else { 1 << 16 })
            .set(|case| case.rows = 1)
            .typed(Y, fp8)
            .holding(X, 1.0)
            .holding(Scale, 1.0)
            .holding(Weight, values.clone())
            .giving_exactly(Y, values);
        table.add(Size::Medium, &format!("hard/every-value-to-{fp8}"), case);
    }
}
