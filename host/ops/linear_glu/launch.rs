//! The checks and the launches of a gated product.

use super::raw::{LinearGlu, LinearGluBackward};
use crate::ops::{
    linear::{Argument, HALVES, check_array, depth_with, in_packets},
    routing::one,
};
use gpu_kernels::linear_glu::{BACKWARD, FORWARD, backward, forward};
use rowfuse_ops::{
    checks,
    product::{EngineKind, Matrices, Product, ProductKernels, ProductLaunch, slice},
};
use rowfuse_runtime::{Array, Error, Matrix, Result, Stack};
use rowfuse_tiles::{Listed, PANEL};

rowfuse_ops::product_operation!(LinearGlu);
rowfuse_ops::product_operation!(LinearGluBackward);

/// What the experts add to a gated product.
#[derive(Clone, Copy, Default)]
pub struct Grouping {
    pub pieces: Option<Array>,
    /// The number of experts, and the elements from one's weights to the next's, and biases.
    pub stack: Option<(usize, [i64; 2])>,
    /// Says that a weight is stored the other way round.
    pub is_transposed: bool,
    /// The gate's weight and bias then have both sides, in alternate columns.
    pub is_interleaved: bool,
}

impl Grouping {
    /// Operand `kind` is 0 for a weight, and 1 for a bias.
    fn stacked(&self, first: Option<Matrix>, kind: usize) -> Option<Stack> {
        let (count, strides) = self.stack.unwrap_or((1, [0; 2]));
        first.map(|first| Stack {
            first,
            count,
            stride: strides[kind],
        })
    }

    unsafe fn tiles(&self, launch: &ProductLaunch) -> Listed {
        // SAFETY: the caller vouches for the list.
        let pieces = unsafe { slice(self.pieces) };
        Listed {
            raster: launch.tiles,
            pieces,
        }
    }
}

/// The K of a product, with its adapter if the first of these is there. They are all there or none is.
fn depth_of(depth: usize, low_rank: &[Argument]) -> Result<usize> {
    if depth == 0 {
        return Err(Error::invalid("size", "K must be at least 8"));
    }
    if low_rank.iter().any(|(_, it)| it.is_some()) {
        for &(name, matrix) in low_rank {
            checks::present(name, matrix, "an adapter has it")?;
        }
    }
    Ok(depth_with(depth, low_rank[0].1.map_or(0, |it| it.columns)))
}

fn gated(m: usize, columns: usize, k: usize) -> Product {
    let mut product = Product::new(m, columns, k);
    product.engine = Some(EngineKind::Wgmma192x128);
    product
}

// SAFETY: the kernels keep within the matrices that they are given.
unsafe impl ProductKernels for LinearGlu {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        let (m, n, k) = (
            self.x.total_rows(),
            self.gate_weight.total_rows(),
            self.x.columns,
        );
        let (dtype, rank) = (self.x.dtype, self.low_x.map_or(0, |it| it.columns));
        self.activation.check()?;
        checks::dtype("x", dtype, &HALVES)?;
        let low_rank = [
            ("low_x", self.low_x),
            ("low_gate_weight", self.low_gate_weight),
            ("low_up_weight", self.low_up_weight),
        ];
        let depth = depth_of(k, &low_rank)?;
        for (operand, size) in [
            (("x", Some(self.x)), [m, k]),
            (("gate_weight", Some(self.gate_weight)), [n, k]),
            (("up_weight", Some(self.up_weight)), [n, k]),
            (("y", Some(self.y)), [m, n]),
            (("gate", self.gate), [m, n]),
            (("up", self.up), [m, n]),
            (low_rank[0], [m, rank]),
            (low_rank[1], [n, rank]),
            (low_rank[2], [n, rank]),
        ] {
            in_packets(operand, &[dtype], size)?;
        }
        for (name, bias) in [("gate_bias", self.gate_bias), ("up_bias", self.up_bias)] {
            check_array(name, bias, &[dtype], n)?;
        }
        Ok(Self::product_of([m, n, depth]))
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.queue_with(launch, &Grouping::default()) }
    }
}

impl LinearGlu {
    pub(crate) fn product_of([m, n, k]: [usize; 3]) -> Product {
        gated(m, 2 * n.next_multiple_of(PANEL as usize), k)
    }

    /// # Safety
    /// The operands are live, and so is all that `grouping` adds to them.
    pub(crate) unsafe fn queue_with(
        &self,
        launch: &ProductLaunch,
        grouping: &Grouping,
    ) -> Result<()> {
        let (matrices, (activation, limit)) = (
            &mut Matrices::new(launch.stream.device()),
            self.activation.for_kernel(),
        );
        let bias = |bias: Option<Array>| grouping.stacked(bias.map(Matrix::from), 1);
        // SAFETY: the caller makes the same promise.
        unsafe {
            let args = forward::Args {
                activation,
                limit,
                x: matrices.factor("x", one(self.x))?,
                weights: [
                    matrices.factor("gate_weight", grouping.stacked(Some(self.gate_weight), 0))?,
                    matrices.factor("up_weight", grouping.stacked(Some(self.up_weight), 0))?,
                ],
                biases: [
                    Matrices::input("gate_bias", bias(self.gate_bias))?,
                    Matrices::input("up_bias", bias(self.up_bias))?,
                ],
                is_transposed: grouping.is_transposed,
                is_interleaved: grouping.is_interleaved,
                steps: (self.x.columns as u32).div_ceil(PANEL),
                low_x: matrices.factor("low_x", one(self.low_x))?,
                low_weights: [
                    matrices.factor("low_gate_weight", one(self.low_gate_weight))?,
                    matrices.factor("low_up_weight", one(self.low_up_weight))?,
                ],
                sides: [
                    Matrices::output("gate", one(self.gate))?,
                    Matrices::output("up", one(self.up))?,
                ],
                y: Matrices::output("y", one(self.y))?,
                tiles: grouping.tiles(launch),
            };
            launch.main(&FORWARD, self.x.dtype, args, &matrices.maps)
        }
    }
}

// SAFETY: as above. A lane writes only the packets that it has read.
unsafe impl ProductKernels for LinearGluBackward {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        let (m, n, k) = (
            self.dy.total_rows(),
            self.down_weight.columns,
            self.dy.columns,
        );
        let (dtype, rank) = (self.dy.dtype, self.low_dy.map_or(0, |it| it.columns));
        self.activation.check()?;
        checks::dtype("dy", dtype, &HALVES)?;
        let low_rank = [("low_dy", self.low_dy), ("low_weight", self.low_weight)];
        let depth = depth_of(k, &low_rank)?;
        for (operand, size) in [
            (("dy", Some(self.dy)), [m, k]),
            (("down_weight", Some(self.down_weight)), [k, n]),
            (("gate", Some(self.gate)), [m, n]),
            (("up", Some(self.up)), [m, n]),
            (("dgate", Some(self.dgate)), [m, n]),
            (("dup", Some(self.dup)), [m, n]),
            (("product", self.product), [m, n]),
            (low_rank[0], [m, rank]),
            (low_rank[1], [rank, n]),
        ] {
            in_packets(operand, &[dtype], size)?;
        }
        Ok(gated(m, n, depth))
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        let (matrices, (activation, limit)) = (
            &mut Matrices::new(launch.stream.device()),
            self.activation.for_kernel(),
        );
        // SAFETY: the caller makes the same promise.
        unsafe {
            let args = backward::Args {
                activation,
                limit,
                factors: [
                    matrices.factor("dy", one(self.dy))?,
                    matrices.factor("down_weight", one(self.down_weight))?,
                ],
                steps: (self.dy.columns as u32).div_ceil(PANEL),
                low_rank: [
                    matrices.factor("low_dy", one(self.low_dy))?,
                    matrices.factor("low_weight", one(self.low_weight))?,
                ],
                sides: [
                    Matrices::input("gate", one(self.gate))?,
                    Matrices::input("up", one(self.up))?,
                ],
                results: [
                    Matrices::output("dgate", one(self.dgate))?,
                    Matrices::output("dup", one(self.dup))?,
                    Matrices::output("product", one(self.product))?,
                ],
                tiles: launch.tiles,
            };
            launch.main(&BACKWARD, self.dy.dtype, args, &matrices.maps)
        }
    }
}
