//! The launches of the experts' forward: sort, gather, the gated product, the down projection, combine.

use super::{
    layer::{Layer, halves},
    raw::Experts,
};
use crate::{
    ops::{linear::in_packets, linear_glu::Grouping},
    raw::{Linear, LinearGlu},
};
use rowfuse_ops::product::{Product, ProductKernels, ProductLaunch, Scratch};
use rowfuse_runtime::{Array, Device, Matrix, Result};

rowfuse_ops::product_operation!(Experts);

impl Experts {
    /// Room for the slots' inputs and later their results, and for their gated products. In FP8,
    /// the second has their gates and ups.
    fn cut(&self, scratch: &mut Scratch) -> Result<(Layer, [Matrix; 2])> {
        let layer = Layer::new(self, scratch)?;
        let second = match (self.layout.fp8, self.kept) {
            (true, Some(kept)) => kept,
            (true, None) => layer.rows(scratch, 2 * layer.gates),
            (false, _) => layer.rows(scratch, layer.gates),
        };
        let rows = [layer.rows(scratch, layer.width), second];
        Ok((layer, rows))
    }

    /// A product with one of the stacks, and the first expert's bias.
    fn linear(&self, x: Matrix, weight: Matrix, bias: Option<Array>, y: Matrix) -> Linear {
        let mut linear = Linear::new(x, weight, y);
        linear.transposed_weight = self.layout.transposed;
        linear.bias = bias.map(|all| Array::new(all.address, all.dtype, y.columns));
        linear
    }

    /// The first expert's.
    fn gated(&self, layer: &Layer, [x, y]: [Matrix; 2]) -> LinearGlu {
        let (both, gates) = (layer.first_of(self.gate_up), layer.gates);
        let [gate_weight, up_weight] = match self.layout {
            layout if layout.interleaved => [both; 2],
            layout if layout.transposed => halves(both),
            _ => [0, gates].map(|skipped| {
                let mut half = both;
                (half.address, half.rows) = (
                    both.address + 2 * skipped as u64 * both.row_stride as u64,
                    gates,
                );
                half
            }),
        };
        let bias = |side: usize| {
            let (skipped, len) = if self.layout.interleaved {
                (0, 2 * gates)
            } else {
                (side * gates, gates)
            };
            self.gate_up_bias
                .map(|all| Array::new(all.address + 2 * skipped as u64, all.dtype, len))
        };
        let mut gated = LinearGlu::new(self.activation, x, gate_weight, up_weight, y);
        [gated.gate_bias, gated.up_bias] = [bias(0), bias(1)];
        [gated.gate, gated.up] = self.kept.map_or([None; 2], |kept| halves(kept).map(Some));
        gated
    }
}

// SAFETY: the kernels keep within the matrices that they are given, which lie in the operands and the scratch.
unsafe impl ProductKernels for Experts {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        let (layer, _) = self.cut(&mut Scratch::at(0))?;
        in_packets(
            ("y", Some(self.y)),
            &[layer.dtype],
            [layer.tokens, layer.width],
        )?;
        Ok(layer.by_rows(LinearGlu::product_of([
            layer.routes.capacity(),
            layer.gates,
            layer.width,
        ])))
    }

    fn scratch_bytes(&self, _: &Device) -> Result<usize> {
        let mut scratch = Scratch::at(0);
        self.cut(&mut scratch).map(|_| scratch.bytes())
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        let (layer, [rows, gated]) = self.cut(&mut Scratch::at(launch.scratch))?;
        let (layout, first) = (self.layout, layer.first_of(self.gate_up));
        let grouping = Grouping {
            pieces: layer.pieces(false).map(|(_, list)| list),
            stack: Some((
                layout.experts,
                [first.rows as i64 * first.row_stride, 2 * layer.gates as i64],
            )),
            is_transposed: layout.transposed,
            is_interleaved: layout.interleaved,
        };
        // SAFETY: the caller has checked the operands, and the scratch has room for the rest.
        unsafe {
            let routes = layer.routes.sort(
                launch,
                (self.indices, layout.experts as i64),
                self.bad_index,
            )?;
            layer.gather(launch, routes, [self.x, rows], None)?;
            if !layout.fp8 {
                self.gated(&layer, [rows, gated])
                    .queue_with(launch, &grouping)?;
                layer.multiply(launch, self.linear(gated, self.down, self.down_bias, rows))?;
            } else if !rows.is_empty() {
                layer.multiply(
                    launch,
                    self.linear(rows, self.gate_up, self.gate_up_bias, gated),
                )?;
                let down = self.linear(
                    halves(gated)[0],
                    layer.first_of(self.down),
                    self.down_bias,
                    rows,
                );
                layer.queue_in_fp8(
                    launch,
                    down,
                    layer.of_each_expert(),
                    Some((self.activation, gated)),
                )?;
            }
            layer.combine(launch, routes, [rows, self.y], Some(self.weights))
        }
    }
}
