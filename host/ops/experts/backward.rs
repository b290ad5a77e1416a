//! The launches of the experts' backward. It sorts the tokens again, which gives the forward's slots.

use super::{
    layer::Layer,
    raw::{Experts, ExpertsBackward},
};
use crate::{
    ops::{
        linear::{Extras, in_packets},
        routing::{either, indices, one, warps},
    },
    raw::{Linear, LinearGlu},
};
use gpu_kernels::{
    experts::{SUM_SLOTS, SUMMING_WARPS, SumArgs, UNGATE, UngateArgs, WEIGH, WeighArgs},
    routing::WARP_COLUMNS,
};
use rowfuse_device::WARP_SIZE;
use rowfuse_ops::product::{Matrices, Product, ProductKernels, ProductLaunch, Scratch, slice};
use rowfuse_runtime::{DType, Device, Grid, Matrix, Result};
use rowfuse_tiles::PANEL;

rowfuse_ops::product_operation!(ExpertsBackward);

/// Each has a row for every slot.
struct Buffers {
    /// Holds dy, then x, and then dx.
    rows: Matrix,
    /// The gradients of the gates and ups, and the gated product. The routing weight is in both.
    dsides: Matrix,
    gated: Matrix,
    slot_weights: Matrix,
    dots: Matrix,
}

impl ExpertsBackward {
    fn cut(&self, scratch: &mut Scratch) -> Result<(Layer, Buffers)> {
        let Self {
            layout,
            activation,
            x,
            indices,
            weights,
            gate_up,
            down,
            dy,
            ..
        } = *self;
        let mut inputs = Experts::new(layout, activation, x, indices, weights, gate_up, down, dy);
        (inputs.kept, inputs.down_bias) = (Some(self.kept), self.down_bias);
        let layer = Layer::new(&inputs, scratch)?;
        let [slot_weights, dots] = [(); 2].map(|()| {
            let slots = layer.routes.capacity();
            Matrix::new(
                scratch.array(DType::F32, slots).address,
                DType::F32,
                slots,
                1,
            )
        });
        // It is last read before `dgate_up` is written, and so can wait there.
        let gated = Matrix::new(0, layer.dtype, layer.routes.capacity(), layer.gates);
        let lender = self.dgate_up.map(|it| it.flattened()).filter(|it| {
            it.slabs == 1
                && it.row_stride == it.columns as i64
                && it.rows * it.columns >= gated.rows * gated.columns
        });
        let buffers = Buffers {
            rows: layer.rows(scratch, layer.width),
            dsides: layer.rows(scratch, 2 * layer.gates),
            gated: match lender {
                Some(it) => Matrix::new(it.address, gated.dtype, gated.rows, gated.columns),
                None => layer.rows(scratch, layer.gates),
            },
            slot_weights,
            dots,
        };
        Ok((layer, buffers))
    }

    /// Queues the gradients of a weight and its bias, from each slot's upstream gradient and input.
    unsafe fn queue_parameters(
        layer: &Layer,
        launch: &ProductLaunch,
        [dweight, dbias]: [Option<Matrix>; 2],
        (upstream, slot_weights, input): (Matrix, Option<Matrix>, Matrix),
    ) -> Result<()> {
        let (experts, pieces) = (layer.layout.experts, layer.pieces(true));
        if let Some(dweight) = dweight {
            let [x, weight] = if layer.layout.transposed {
                [input, upstream]
            } else {
                [upstream, input]
            };
            let mut linear = Linear::new(x, weight, layer.first_of(dweight));
            (linear.transposed_x, linear.transposed_weight) = (true, true);
            let extras = Extras {
                pieces,
                results: Some(experts),
                ..Extras::default()
            };
            // SAFETY: the caller vouches for the operands.
            unsafe { layer.queue(launch, linear, extras)? };
        }
        if dbias.is_none() {
            return Ok(());
        }
        let blocks = experts * upstream.columns.div_ceil(WARP_COLUMNS as usize);
        // SAFETY: as above.
        unsafe {
            let args = SumArgs {
                by_depth: slice(pieces.map(|(_, list)| list)),
                step_panels: layer.layout.step() / PANEL,
                rows: Matrices::input("workspace", one(upstream))?,
                slot_weights: Matrices::input("workspace", one(slot_weights))?,
                sums: either("dbias", dbias)?,
            };
            launch.beside(
                &SUM_SLOTS,
                layer.dtype,
                Grid::new(blocks as u32, SUMMING_WARPS * WARP_SIZE),
                args,
            )
        }
    }

    unsafe fn queue_dweights(
        &self,
        layer: &Layer,
        launch: &ProductLaunch,
        dots: Matrix,
    ) -> Result<()> {
        let bias = self
            .down_bias
            .map(|it| Matrix::new(it.address, it.dtype, self.layout.experts, layer.width));
        let in_warp = bias.map_or(WARP_SIZE as usize, |_| 1);
        let count = self
            .dweights
            .map_or(0, |_| self.indices.len.div_ceil(in_warp));
        // SAFETY: the caller vouches for the operands.
        unsafe {
            let args = WeighArgs {
                slots: slice(layer.routes.slots),
                indices: indices(self.indices),
                choices: layer.choices as u32,
                dots: Matrices::input("workspace", one(dots))?,
                dy: Matrices::input("dy", one(self.dy))?,
                down_bias: Matrices::input("down_bias", one(bias))?,
                dweights: either("dweights", self.dweights)?,
            };
            launch.beside(&WEIGH, layer.dtype, warps(count), args)
        }
    }
}

// SAFETY: as for the forward.
unsafe impl ProductKernels for ExpertsBackward {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        let (layer, _) = self.cut(&mut Scratch::at(0))?;
        let (either, experts) = ([layer.dtype, DType::F32], self.layout.experts);
        for operand in [("dy", Some(self.dy)), ("dx", self.dx)] {
            in_packets(operand, &[layer.dtype], [layer.tokens, layer.width])?;
        }
        layer.check_weights("dweights", self.dweights)?;
        layer.check_stacks(
            [("dgate_up", self.dgate_up), ("ddown", self.ddown)],
            &either,
        )?;
        in_packets(
            ("dgate_up_bias", self.dgate_up_bias),
            &either,
            [experts, 2 * layer.gates],
        )?;
        in_packets(
            ("ddown_bias", self.ddown_bias),
            &either,
            [experts, layer.width],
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
        let (layer, buffers) = self.cut(&mut Scratch::at(launch.scratch))?;
        let Buffers {
            rows,
            dsides,
            gated,
            slot_weights,
            dots,
        } = buffers;
        let (layout, (activation, limit)) = (self.layout, self.activation.for_kernel());
        let mut of_gated = Linear::new(rows, self.down, gated);
        of_gated.transposed_weight = !layout.transposed;
        // SAFETY: the caller has checked the operands, and the scratch has room for the rest.
        unsafe {
            let routes = layer
                .routes
                .sort(launch, (self.indices, layout.experts as i64), None)?;
            layer.gather(
                launch,
                routes,
                [self.dy, rows],
                Some([self.weights, slot_weights]),
            )?;
            layer.multiply(launch, of_gated)?;
            let ([gates, ups], is_kept_interleaved) = layer.sides(self.kept);
            let args = UngateArgs {
                activation,
                limit,
                used: *routes.used,
                kept: [
                    Matrices::input("kept", one(gates))?,
                    Matrices::input("kept", one(ups))?,
                ],
                is_kept_interleaved,
                gated: Matrices::output("workspace", one(gated))?,
                dsides: Matrices::output("workspace", one(dsides))?,
                is_interleaved: layout.interleaved,
                slot_weights: Matrices::input("workspace", one(slot_weights))?,
                dots: Matrices::output("workspace", one(dots))?,
            };
            launch.beside(&UNGATE, layer.dtype, warps(layer.routes.capacity()), args)?;
            self.queue_dweights(&layer, launch, dots)?;
            Self::queue_parameters(
                &layer,
                launch,
                [self.ddown, self.ddown_bias],
                (rows, Some(slot_weights), gated),
            )?;
            if self.dgate_up.is_some() {
                layer.gather(launch, routes, [self.x, rows], None)?;
            }
            Self::queue_parameters(
                &layer,
                launch,
                [self.dgate_up, self.dgate_up_bias],
                (dsides, None, rows),
            )?;
            let Some(dx) = self.dx else {
                return Ok(());
            };
            let mut linear = Linear::new(dsides, self.gate_up, rows);
            linear.transposed_weight = !layout.transposed;
            layer.multiply(launch, linear)?;
            layer.combine(launch, routes, [rows, dx], None)
        }
    }
}
