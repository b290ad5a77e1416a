//! The experts' products in FP8. Each casts its two factors into room that all of them share.

use super::layer::Layer;
use crate::{
    Activation, Scaling,
    ops::{
        linear::{Extras, stored},
        linear_fp8::{Casting, Factor},
    },
    raw::Linear,
};
use rowfuse_ops::product::{ProductLaunch, Scratch};
use rowfuse_runtime::{Matrix, Result};

/// Of an M x N x K product, whose second factor may be a stack.
fn factors(scratch: &mut Scratch, [m, n, k]: [usize; 3], count: Option<usize>) -> [Factor; 2] {
    [
        Factor::within(scratch, Scaling::Rows, [m, k], None),
        Factor::within(scratch, Scaling::Blocks, [n, k], count),
    ]
}

impl Layer {
    /// The most that a product with either weight needs, whichever way round.
    pub fn factor_bytes(&self) -> usize {
        let (slots, experts) = (self.routes.capacity(), Some(self.layout.experts));
        let weights = [self.gates, 2 * self.gates].into_iter();
        let sides = weights.flat_map(|gates| [[gates, self.width], [self.width, gates]]);
        let products = sides.flat_map(|[n, k]| [([slots, n, k], experts), ([n, k, slots], None)]);
        let bytes = products.map(|(size, count)| {
            let mut scratch = Scratch::at(0);
            factors(&mut scratch, size, count);
            scratch.bytes()
        });
        bytes.max().unwrap_or(0)
    }

    /// With `gated`, the first factor is the gated product of those gates and ups, and `x` has its size.
    ///
    /// # Safety
    /// The operands are live, and the sort has been queued.
    pub unsafe fn queue_in_fp8(
        &self,
        launch: &ProductLaunch,
        mut linear: Linear,
        mut extras: Extras,
        gated: Option<(Activation, Matrix)>,
    ) -> Result<()> {
        let operands = [
            (linear.x, linear.transposed_x),
            (linear.weight, linear.transposed_weight),
        ];
        let [[m, k], [n, _]] = operands
            .map(|(it, is_transposed)| stored([it.total_rows(), it.columns], is_transposed));
        let factors = factors(&mut Scratch::at(self.factors), [m, n, k], extras.weights);
        for (place, (factor, (matrix, is_transposed))) in
            factors.into_iter().zip(operands).enumerate()
        {
            let mut casting = Casting {
                size: [matrix.total_rows(), matrix.columns],
                factors: [None; 2],
                // All but a stack of weights have a row for each slot.
                used: factor.count.is_none().then_some(self.routes.used),
            };
            casting.factors[usize::from(is_transposed)] = Some(factor);
            // SAFETY: the caller makes the same promise, and the room is that of `factor_bytes`.
            unsafe {
                match gated.filter(|_| place == 0) {
                    Some((activation, kept)) => {
                        let (sides, is_interleaved) = self.sides(kept);
                        casting.queue_gated(launch, activation, sides, is_interleaved)?
                    }
                    None => casting.queue(
                        launch,
                        [("x", Some(matrix)), ("x", None), ("x", None)],
                        false,
                    )?,
                }
            }
        }
        [linear.x, linear.weight] = factors.map(|it| it.pairs(self.dtype));
        (linear.transposed_x, linear.transposed_weight) = (false, false);
        extras.scales = Some(factors.map(|it| it.scales));
        // SAFETY: as above.
        unsafe { linear.queue_beside(launch, &extras) }
    }
}
