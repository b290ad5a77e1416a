//! The builders of the modulated norms. Their optional operands come from the declarations in `raw`.

use super::raw;
use crate::{
    Norm,
    safe::{Borrows, Call},
};
use rowfuse_runtime::{Element, View, ViewMut};

/// `y = norm(x) * (1 + scale) + shift`, with a row of `scale` and of `shift` for each sample.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let x = Buffer::from_slice(&stream, &[-1.0f32, 1.0, -1.0, 1.0])?;
/// let scale = Buffer::from_slice(&stream, &[0.0f32, 0.0, 1.0, 1.0])?;
/// let mut y = Buffer::<f32>::zeros(&stream, 4)?;
///
/// let shape = [2, 2];
/// ModulatedNorm::new(Norm::Layer, x.view(shape)?, scale.view(shape)?, y.view_mut(shape)?, 0.0)
///     .launch(&stream)?;
/// assert_eq!(y.to_vec(&stream)?, [-1.0, 1.0, -2.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
pub type ModulatedNorm<'a> = Call<'a, raw::ModulatedNorm>;

impl<'a> ModulatedNorm<'a> {
    /// `x` is f32, f16 or bf16, and `scale` has that type or f32. Its rows divide those of `x`.
    pub fn new<T: Element, Scale: Element>(
        norm: Norm,
        x: View<'a, T>,
        scale: View<'a, Scale>,
        y: ViewMut<'a, T>,
        eps: f32,
    ) -> Self {
        let mut borrows = Borrows::on(x.device());
        let (x, scale) = (borrows.add("x", x), borrows.add("scale", scale));
        let raw = raw::ModulatedNorm::new(norm, x, scale, borrows.add::<T, _>("y", y), eps);
        Self { raw, borrows }
    }
}

/// The gradients of [`ModulatedNorm`]. Those that are sums need a workspace, as in
/// [`NormBackward`](crate::NormBackward).
pub type ModulatedNormBackward<'a> = Call<'a, raw::ModulatedNormBackward>;

impl<'a> ModulatedNormBackward<'a> {
    /// `x`, `scale` and `rstd` are the forward's.
    pub fn new<T: Element, Scale: Element>(
        norm: Norm,
        x: View<'a, T>,
        scale: View<'a, Scale>,
        dy: View<'a, T>,
        rstd: impl Into<View<'a, f32>>,
        dx: ViewMut<'a, T>,
    ) -> Self {
        let mut borrows = Borrows::on(x.device());
        let raw = raw::ModulatedNormBackward::new(
            norm,
            borrows.add("x", x),
            borrows.add("scale", scale),
            borrows.add("dy", dy),
            borrows.add("rstd", rstd),
            borrows.add::<T, _>("dx", dx),
        );
        Self { raw, borrows }
    }
}
