//! What the forward and the backward of a layer of experts have in common.

use super::{raw::Experts, safe::ExpertLayout};
use crate::ops::{
    linear::{Argument, Extras, HALVES, check_array, in_packets, stored},
    routing::{self, MOST_GROUPS, Routes, either, one, warps},
};
use crate::raw::Linear;
use gpu_kernels::{
    experts::{Args, COMBINE, COMBINED_COLUMNS, GATHER},
    routing::Routes as Sorted,
};
use rowfuse_ops::{
    checks,
    product::{Listing, Matrices, Product, ProductLaunch, Scratch},
};
use rowfuse_runtime::{Array, DType, Error, Matrix, Result, TensorMaps};

/// The sizes of a layer whose inputs have been checked, and room for its routes.
pub struct Layer {
    pub layout: ExpertLayout,
    pub dtype: DType,
    pub tokens: usize,
    pub choices: usize,
    pub width: usize,
    pub gates: usize,
    pub routes: Routes,
    /// In FP8, the address of room for the factors of one product.
    pub factors: u64,
}

impl Layer {
    pub fn new(inputs: &Experts, scratch: &mut Scratch) -> Result<Self> {
        let (layout, dtype) = (inputs.layout, inputs.x.dtype);
        let (tokens, width, choices) = (
            inputs.x.total_rows(),
            inputs.x.columns,
            inputs.weights.columns,
        );
        inputs.activation.check()?;
        checks::dtype("x", dtype, &HALVES)?;
        checks::dtype("indices", inputs.indices.dtype, &[DType::I64, DType::I32])?;
        if !(1..=MOST_GROUPS).contains(&layout.experts) {
            return Err(Error::invalid(
                "layout",
                format!("there must be 1 to {MOST_GROUPS} experts"),
            ));
        }
        let gates = match layout.transposed {
            true => inputs.down.total_rows() / layout.experts,
            false => inputs.down.columns,
        };
        if width == 0 || !(8..=1 << 29).contains(&gates) || !gates.is_multiple_of(8) {
            return Err(Error::invalid(
                "down",
                "H and I must be positive multiples of 8, and I at most 2^29",
            ));
        }
        checks::length(
            "indices",
            inputs.indices.len,
            tokens.saturating_mul(choices),
        )?;
        checks::at_most_rows("indices", layout.slots(inputs.indices.len))?;
        checks::at_most_rows(
            "x",
            tokens.saturating_mul(width.div_ceil(COMBINED_COLUMNS as usize)),
        )?;
        let routes = Routes::new(
            scratch,
            inputs.indices.len,
            Some(layout.experts),
            layout.step(),
        );
        let mut layer = Self {
            layout,
            dtype,
            tokens,
            choices,
            width,
            gates,
            routes,
            factors: 0,
        };

        in_packets(("x", Some(inputs.x)), &[dtype], [tokens, width])?;
        check_array("bad_index", inputs.bad_index, &[DType::I32], 1)?;
        layer.check_weights("weights", Some(inputs.weights))?;
        layer.check_stacks(
            [
                ("gate_up", Some(inputs.gate_up)),
                ("down", Some(inputs.down)),
            ],
            &[dtype],
        )?;
        in_packets(
            ("kept", inputs.kept),
            &[dtype],
            [routes.capacity(), 2 * gates],
        )?;
        for (name, bias, len) in [
            ("gate_up_bias", inputs.gate_up_bias, 2 * gates),
            ("down_bias", inputs.down_bias, width),
        ] {
            in_packets(
                (name, bias.map(Matrix::from)),
                &[dtype],
                [1, layout.experts * len],
            )?;
        }
        if layout.fp8 {
            layer.factors = scratch.array(DType::U8, layer.factor_bytes()).address;
        }
        Ok(layer)
    }

    pub fn check_weights(&self, name: &'static str, weights: Option<Matrix>) -> Result<()> {
        weights.map_or(Ok(()), |weights| {
            checks::dtype(name, weights.dtype, &[self.dtype, DType::F32])?;
            checks::size(name, &weights, self.tokens, self.choices)?;
            TensorMaps::unmapped(name, &weights).map(drop)
        })
    }

    /// Of `gate_up` and `down`, or their gradients.
    pub fn check_stacks(&self, stacks: [Argument; 2], dtypes: &[DType]) -> Result<()> {
        let sizes = [[2 * self.gates, self.width], [self.width, self.gates]];
        stacks.into_iter().zip(sizes).try_for_each(|(stack, size)| {
            let [rows, columns] = stored(size, self.layout.transposed);
            in_packets(stack, dtypes, [self.layout.experts * rows, columns])
        })
    }

    /// The first expert's part of a stack.
    pub fn first_of(&self, stack: Matrix) -> Matrix {
        let rows = stack.total_rows() / self.layout.experts;
        Matrix::new(stack.address, stack.dtype, rows, stack.columns)
            .with_row_stride(stack.flattened().row_stride)
    }

    /// Room for a row of each slot.
    pub fn rows(&self, scratch: &mut Scratch, columns: usize) -> Matrix {
        scratch.matrix(self.dtype, self.routes.capacity(), columns)
    }

    /// The list of each expert's slots as rows, or as steps along K.
    pub fn pieces(&self, is_depth: bool) -> Option<(Listing, Array)> {
        let experts = self.layout.experts;
        let listing = match is_depth {
            true => Listing::Depth(experts as u32),
            false => Listing::Rows(experts.min(self.routes.slots.len) as u32),
        };
        self.routes
            .lists
            .map(|lists| (listing, lists[usize::from(is_depth)]))
    }

    pub fn by_rows(&self, mut product: Product) -> Product {
        product.listing = self.pieces(false).map(|(listing, _)| listing);
        product
    }

    /// Queues a product of each expert's slots with its weight, of which `linear` has the whole stack.
    ///
    /// # Safety
    /// For this and all that follow: the operands are live, and the sort has been queued.
    pub unsafe fn multiply(&self, launch: &ProductLaunch, mut linear: Linear) -> Result<()> {
        linear.weight = self.first_of(linear.weight);
        // SAFETY: the caller makes the same promise.
        unsafe { self.queue(launch, linear, self.of_each_expert()) }
    }

    pub fn of_each_expert(&self) -> Extras {
        let (pieces, weights) = (self.pieces(false), Some(self.layout.experts));
        Extras {
            pieces,
            weights,
            ..Extras::default()
        }
    }

    /// Queues any of its products.
    pub unsafe fn queue(
        &self,
        launch: &ProductLaunch,
        linear: Linear,
        extras: Extras,
    ) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe {
            match self.layout.fp8 && self.routes.capacity() > 0 {
                true => self.queue_in_fp8(launch, linear, extras, None),
                false => linear.queue_beside(launch, &extras),
            }
        }
    }

    /// The gates and the ups of a product with `gate_up`, and whether each is the matrix that has both.
    pub fn sides(&self, kept: Matrix) -> ([Matrix; 2], bool) {
        match self.layout.fp8 && self.layout.interleaved {
            true => ([kept; 2], true),
            false => (halves(kept), false),
        }
    }

    /// Queues the move of each token's row to its slots, and of its `weights` to a column.
    pub unsafe fn gather(
        &self,
        launch: &ProductLaunch,
        routes: Sorted,
        rows: [Matrix; 2],
        weights: Option<[Matrix; 2]>,
    ) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe {
            let mut args = self.args(routes, rows, weights.map(|it| it[0]))?;
            args.slot_weights = Matrices::output("workspace", one(weights.map(|it| it[1])))?;
            launch.beside(
                &GATHER,
                self.dtype,
                warps(self.routes.capacity().max(self.tokens)),
                args,
            )
        }
    }

    /// Queues the sum of each token's slots.
    pub unsafe fn combine(
        &self,
        launch: &ProductLaunch,
        routes: Sorted,
        rows: [Matrix; 2],
        weights: Option<Matrix>,
    ) -> Result<()> {
        let grid = routing::warps(self.tokens * self.width.div_ceil(COMBINED_COLUMNS as usize));
        // SAFETY: the caller makes the same promise.
        unsafe {
            launch.beside(
                &COMBINE,
                self.dtype,
                grid,
                self.args(routes, rows, weights)?,
            )
        }
    }

    unsafe fn args(
        &self,
        routes: Sorted,
        [source, target]: [Matrix; 2],
        weights: Option<Matrix>,
    ) -> Result<Args> {
        // SAFETY: the caller vouches for the operands.
        unsafe {
            Ok(Args {
                routes,
                choices: self.choices as u32,
                weights: either("weights", weights)?,
                source: Matrices::input("x", one(source))?,
                target: Matrices::output("y", one(target))?,
                slot_weights: Matrices::output("workspace", None)?,
            })
        }
    }
}

/// The left and the right half of a matrix.
pub fn halves(matrix: Matrix) -> [Matrix; 2] {
    let columns = matrix.columns / 2;
    [0, columns].map(|skipped| {
        let mut half = matrix;
        (half.address, half.columns) = (
            matrix.address + (skipped * matrix.dtype.size()) as u64,
            columns,
        );
        half
    })
}
