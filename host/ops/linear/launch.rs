//! The checks and the launches of a product.

use super::raw::Linear;
use gpu_kernels::linear::{Args, Sink, SumArgs, entries::*};
use rowfuse_ops::{
    checks,
    product::{EngineKind, Product, ProductKernels, ProductLaunch},
};
use rowfuse_runtime::{DType, Error, Matrix, Result, TensorMaps};
use std::ops::Range;

rowfuse_ops::product_operation!(Linear);

// SAFETY: the kernels keep within the matrices that they are given.
unsafe impl ProductKernels for Linear {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        let (dtype, y) = (self.x.dtype, &self.y);
        checks::dtype("x", dtype, &[DType::F16, DType::Bf16])?;
        checks::dtype("weight", self.weight.dtype, &[dtype])?;
        let results = [dtype, DType::F32];
        checks::dtype("y", y.dtype, &results[usize::from(self.accumulate)..])?;

        let sides = |matrix: &Matrix, is_transposed| match is_transposed {
            true => [matrix.columns, matrix.total_rows()],
            false => [matrix.total_rows(), matrix.columns],
        };
        let ([m, k], [n, depth]) = (
            sides(&self.x, self.transposed_x),
            sides(&self.weight, self.transposed_weight),
        );
        if depth != k {
            return Err(Error::Shape {
                argument: "weight",
                expected: if self.transposed_weight {
                    format!("{k} x N")
                } else {
                    format!("N x {k}")
                },
                found: format!("{} x {}", self.weight.total_rows(), self.weight.columns),
            });
        }
        checks::size("y", y, m, n)?;
        if let Some(bias) = self.bias {
            checks::dtype("bias", bias.dtype, &[dtype])?;
            checks::length("bias", bias.len, n)?;
        }
        for (argument, matrix) in [("x", &self.x), ("weight", &self.weight), ("y", y)] {
            TensorMaps::unmapped(argument, matrix)?;
        }
        let mut product = Product::new(m, n, k);
        product.is_mapped = TensorMaps::can_map(&self.x) && TensorMaps::can_map(&self.weight);
        product.may_cut = true;
        Ok(product)
    }

    fn rows(&self, rows: Range<usize>) -> Self {
        let part = |matrix: Matrix, is_transposed: bool| {
            let mut part = matrix.flattened();
            let (len, stride) = match is_transposed {
                true => (&mut part.columns, 1),
                false => (&mut part.rows, part.row_stride),
            };
            *len = rows.len();
            let skipped = (rows.start * part.dtype.size()) as i64;
            part.address = part
                .address
                .wrapping_add_signed(stride.wrapping_mul(skipped));
            part
        };
        let (x, y) = (part(self.x, self.transposed_x), part(self.y, false));
        Self { x, y, ..*self }
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        let (device, dtype, mut maps) =
            (launch.stream.device(), self.x.dtype, TensorMaps::default());
        let no_bias = TensorMaps::unmapped("bias", &Matrix::new(0, dtype, 0, 0))?;
        let last = Sink {
            bias: self.bias.map_or(Ok(no_bias), |bias| {
                TensorMaps::unmapped("bias", &bias.into())
            })?,
            y: maps.output(device, "y", &self.y)?,
            accumulates: self.accumulate,
            part_rows: 0,
        };
        let parts = launch
            .parts
            .map(|parts| TensorMaps::unmapped("workspace", &parts))
            .transpose()?;
        let args = Args {
            x: maps.input(device, "x", &self.x)?,
            weight: maps.input(device, "weight", &self.weight)?,
            transposed: [self.transposed_x, self.transposed_weight],
            tiles: launch.tiles,
            sink: parts.map_or(last, |y| Sink {
                bias: no_bias,
                y,
                accumulates: false,
                part_rows: launch.tiles.padded_rows(),
            }),
        };
        let entries = match launch.plan.engine {
            EngineKind::Wgmma256 => [&WIDE, &WIDE_TO_F32],
            EngineKind::Wgmma192 => [&MIDDLING, &MIDDLING_TO_F32],
            EngineKind::Wgmma128 => [&NARROW, &NARROW_TO_F32],
            EngineKind::Mma => [&PORTABLE, &PORTABLE_TO_F32],
        };
        let is_f32 = self.y.dtype == DType::F32;
        // SAFETY: the caller has checked the operands, and the entries are for their types.
        unsafe {
            launch.main(
                entries[usize::from(is_f32 || parts.is_some())],
                dtype,
                args,
                &maps,
            )?;
            let Some(parts) = parts else {
                return Ok(());
            };
            let (count, sink) = (launch.plan.parts.into(), last);
            launch.sum(
                if is_f32 { &SUM_TO_F32 } else { &SUM },
                dtype,
                SumArgs { parts, count, sink },
            )
        }
    }
}
