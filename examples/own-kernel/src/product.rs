//! The launches of the products.

use kernels::{product::*, squared_relu::*};
use rowfuse_ops::product::{Product, TilePlan};
use rowfuse_runtime::{Buffer, Grid, Result, Stream, bf16};

/// The steps of the guide's chapter on products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Naive,
    SharedTiles,
    Mma,
    /// It needs Hopper, and a K that is a multiple of 8.
    Wgmma,
}

impl Step {
    /// Those that this stream's device runs.
    pub fn all_on(stream: &Stream) -> &'static [Self] {
        let count = 3 + usize::from(stream.device().info().has_wgmma());
        &[Self::Naive, Self::SharedTiles, Self::Mma, Self::Wgmma][..count]
    }

    /// `c = a · bᵀ`, of M x N x K.
    pub fn multiply(
        self,
        stream: &Stream,
        [a, b]: [&Buffer<bf16>; 2],
        c: &mut Buffer<bf16>,
        size: [usize; 3],
    ) -> Result<()> {
        let [m, n, k] = size;
        let squares = Grid::new(
            [n, m].map(|len| len.div_ceil(SIDE) as u32),
            [SIDE as u32; 2],
        );
        let (kernel, plan) = match self {
            Self::Naive => return stream.launch(&naive, squares, (a, b, c, m, n, k)),
            Self::SharedTiles => {
                return stream.launch(&in_shared_tiles, squares, (a, b, c, m, n, k));
            }
            Self::Mma => (&by_mma, TilePlan::PORTABLE),
            Self::Wgmma => (&by_wgmma, TilePlan::WIDE),
        };
        let (grid, tiles) = Product::new(m, n, k).place(plan, stream.device().info())?;
        stream.launch(
            kernel,
            grid,
            (a.view([m, k])?, b.view([n, k])?, c.view_mut([m, n])?, tiles),
        )
    }
}

/// `relu(x · weightᵀ + bias)²`, of M x N x K.
pub fn squared_relu(
    stream: &Stream,
    [x, weight, bias]: [&Buffer<bf16>; 3],
    [m, n, k]: [usize; 3],
) -> Result<Buffer<bf16>> {
    let info = stream.device().info();
    let (kernel, plan) = match info.has_wgmma() && k > 0 && k.is_multiple_of(8) {
        true => (&squared_relu_by_wgmma, TilePlan::WIDE),
        false => (&squared_relu_by_mma, TilePlan::PORTABLE),
    };
    let (grid, tiles) = Product::new(m, n, k).place(plan, info)?;
    let mut y = Buffer::zeros(stream, m * n)?;
    let (x, weight, bias) = (x.view([m, k])?, weight.view([n, k])?, bias.view([1, n])?);
    stream.launch(kernel, grid, (x, weight, bias, y.view_mut([m, n])?, tiles))?;
    Ok(y)
}
