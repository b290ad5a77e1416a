//! The checks and the launches of the casts.

use super::{
    Factor,
    raw::{CastFp8, GluBackwardFp8},
    safe::Scaling,
};
use crate::{
    Activation,
    ops::{
        linear::{Argument, Extras, HALVES, in_packets, joined, joined_size},
        routing::one,
    },
};
use gpu_kernels::cast_fp8::{
    Args, Blocks, Cast, GLU, GLU_BACKWARD, GluArgs, GluBackwardArgs, PLAIN, THREADS,
};
use rowfuse_ops::{
    checks,
    product::{EngineKind, Matrices, Product, ProductKernels, ProductLaunch, slice},
};
use rowfuse_runtime::{Array, Error, Grid, Matrix, Result};
use rowfuse_tiles::SCALED_BLOCK;

rowfuse_ops::product_operation!(CastFp8);
rowfuse_ops::product_operation!(GluBackwardFp8);

/// What is to become of a matrix, or of a stack.
#[derive(Clone, Copy)]
pub struct Casting {
    pub size: [usize; 2],
    /// Its own factor, and that of its transpose.
    pub factors: [Option<Factor>; 2],
    /// One i32 on the device, if only so many of its rows count.
    pub used: Option<Array>,
}

/// # Safety
/// For each unsafe function here: all that it is given is live, and has the sizes that `size` implies.
impl Casting {
    /// A cast has the planner's checks of a product with a tile for each of its blocks.
    fn product(&self) -> Product {
        let mut product = Product::new(self.size[0], self.size[1], 0);
        product.engine = Some(EngineKind::Wgmma128x128);
        product
    }

    fn count(&self) -> Option<usize> {
        self.factors.iter().find_map(|it| it.as_ref()?.count)
    }

    unsafe fn placed(&self) -> Result<(Grid, Blocks, [Cast; 2])> {
        let size = self.size.map(|len| len.div_ceil(SCALED_BLOCK as usize));
        let blocks = i32::try_from(size[0] * size[1] * self.count().unwrap_or(1))
            .map_err(|_| Error::invalid("size", "there are 2^31 blocks of scales or more"))?;
        let grid = Grid::new(blocks as u32, THREADS);
        // SAFETY: see above.
        unsafe {
            let (size, used) = (size.map(|it| it as u32), slice(self.used));
            let casts = [
                Factor::as_cast(self.factors[0])?,
                Factor::as_cast(self.factors[1])?,
            ];
            Ok((grid, Blocks { size, used }, casts))
        }
    }

    /// The first of the parts is there.
    pub unsafe fn queue(
        &self,
        launch: &ProductLaunch,
        parts: [Argument; 3],
        is_joined_down: bool,
    ) -> Result<()> {
        let dtype = parts[0].1.map_or(HALVES[0], |it| it.dtype);
        // SAFETY: see above.
        unsafe {
            let (grid, blocks, casts) = self.placed()?;
            let x = joined(parts, usize::from(!is_joined_down), |(name, part)| {
                // One with no element may lie anywhere, and the threads beyond the edge ask it for zeros.
                let part = part.filter(|it| !it.is_empty());
                Matrices::input(name, part.map(|it| Extras::stack(it, self.count())))
            })?;
            let args = Args {
                blocks,
                x,
                is_joined_down,
                casts,
            };
            launch.beside(&PLAIN, dtype, grid, args)
        }
    }

    unsafe fn gated(
        &self,
        activation: Activation,
        [gate, up]: [Matrix; 2],
        is_interleaved: bool,
    ) -> Result<(Grid, GluArgs)> {
        let (activation, limit) = activation.for_kernel();
        // SAFETY: see above.
        unsafe {
            let (grid, blocks, casts) = self.placed()?;
            let sides = [
                Matrices::input("gate", one(gate))?,
                Matrices::input("up", one(up))?,
            ];
            Ok((
                grid,
                GluArgs {
                    blocks,
                    activation,
                    limit,
                    sides,
                    is_interleaved,
                    casts,
                },
            ))
        }
    }

    /// If the gate and up are interleaved, each is the matrix that has both.
    pub unsafe fn queue_gated(
        &self,
        launch: &ProductLaunch,
        activation: Activation,
        sides: [Matrix; 2],
        is_interleaved: bool,
    ) -> Result<()> {
        // SAFETY: see above.
        unsafe {
            let (grid, args) = self.gated(activation, sides, is_interleaved)?;
            launch.beside(&GLU, sides[0].dtype, grid, args)
        }
    }
}

impl CastFp8 {
    fn parts(&self) -> [Argument; 3] {
        [
            ("x", Some(self.x)),
            ("second_x", self.second_x),
            ("third_x", self.third_x),
        ]
    }

    fn casting(&self) -> Result<Casting> {
        let (dtype, parts) = (self.x.dtype, self.parts());
        self.activation.check()?;
        checks::dtype("x", dtype, &HALVES)?;
        let size @ [m, n] = joined_size(parts, usize::from(!self.joined_down), dtype)?;
        for part in parts {
            let own = part.1.map_or([0; 2], |it| [it.total_rows(), it.columns]);
            in_packets(part, &[dtype], own)?;
        }
        if self.up.is_some() {
            checks::absent("second_x", self.second_x, "a gate is in one piece")?;
        }
        in_packets(("up", self.up), &[dtype], size)?;
        let straight = [("y", self.y), ("scales", self.scales)];
        let transposed = [
            ("transposed", self.transposed),
            ("transposed_scales", self.transposed_scales),
        ];
        let factors = [
            Factor::checked(straight, self.scaling, size)?,
            Factor::checked(transposed, self.transposed_scaling, [n, m])?,
        ];
        Ok(Casting {
            size,
            factors,
            used: None,
        })
    }
}

// SAFETY: the kernels keep within the matrices that they are given.
unsafe impl ProductKernels for CastFp8 {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        Ok(self.casting()?.product())
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        let casting = self.casting()?;
        // SAFETY: the caller has checked the operands.
        unsafe {
            match self.up {
                Some(up) => casting.queue_gated(launch, self.activation, [self.x, up], false),
                None => casting.queue(launch, self.parts(), self.joined_down),
            }
        }
    }
}

impl GluBackwardFp8 {
    /// That of the gated product, and the two factors of the gradients.
    fn casting(&self) -> Result<(Casting, [Option<Factor>; 2])> {
        let (dtype, size @ [m, n]) = (self.gate.dtype, [self.gate.total_rows(), self.gate.columns]);
        self.activation.check()?;
        checks::dtype("gate", dtype, &HALVES)?;
        for (name, matrix) in [
            ("gate", self.gate),
            ("up", self.up),
            ("dy", self.dy),
            ("dgate", self.dgate),
            ("dup", self.dup),
        ] {
            in_packets((name, Some(matrix)), &[dtype], size)?;
        }
        if !n.is_multiple_of(SCALED_BLOCK as usize) {
            return Err(Error::invalid(
                "gate",
                "its columns must be a multiple of 128",
            ));
        }
        let both = [("both", self.both), ("both_scales", self.both_scales)];
        let transposed = [
            ("transposed", self.transposed),
            ("transposed_scales", self.transposed_scales),
        ];
        let product = [
            ("product", self.product),
            ("product_scales", self.product_scales),
        ];
        let factors = [None, Factor::checked(product, Scaling::Blocks, [n, m])?];
        let of_gradients = [
            Factor::checked(both, Scaling::Rows, [m, n.saturating_mul(2)])?,
            Factor::checked(transposed, Scaling::Rows, [n.saturating_mul(2), m])?,
        ];
        Ok((
            Casting {
                size,
                factors,
                used: None,
            },
            of_gradients,
        ))
    }
}

// SAFETY: as above. A thread writes only the packets of `dy` that it has read.
unsafe impl ProductKernels for GluBackwardFp8 {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        Ok(self.casting()?.0.product())
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        let (casting, [both, transposed]) = self.casting()?;
        // SAFETY: the caller has checked the operands.
        unsafe {
            let (grid, forward) = casting.gated(self.activation, [self.gate, self.up], false)?;
            let args = GluBackwardArgs {
                forward,
                dy: Matrices::input("dy", one(self.dy))?,
                dsides: [
                    Matrices::output("dgate", one(self.dgate))?,
                    Matrices::output("dup", one(self.dup))?,
                ],
                casts: [Factor::as_cast(both)?, Factor::as_cast(transposed)?],
            };
            launch.beside(&GLU_BACKWARD, self.gate.dtype, grid, args)
        }
    }
}
