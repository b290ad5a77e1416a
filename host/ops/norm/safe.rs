//! The norms' builders. Their optional operands and settings come from the declarations in `raw`.

pub use super::settings::{Norm, Rounding};

use super::raw;
use crate::safe::{Borrows, Call};
use rowfuse_runtime::{Element, View, ViewMut};

/// `y = (s - mean) * rstd * (weight + weight_offset) + bias`, where `s` is `x + residual`, and
/// RMSNorm has no mean.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let x = Buffer::from_slice(&stream, &[2.0f32, -2.0])?;
/// let weight = Buffer::from_slice(&stream, &[1.0f32, 1000.0])?;
/// let scale = Buffer::from_slice(&stream, &[2.0])?;
/// let mut y = Buffer::<E4M3>::zeros(&stream, 2)?;
/// let mut amax = Buffer::zeros(&stream, 1)?;
///
/// NormForward::new(Norm::Rms, x.view([1, 2])?, y.view_mut([1, 2])?, 0.0)
///     .weight(&weight)
///     .scale(&scale)
///     .amax(&mut amax)
///     .launch(&stream)?;
///
/// // 2, and -2000 saturated to -448.
/// assert_eq!(y.to_vec(&stream)?, [E4M3(0x40), E4M3(0xFE)]);
/// assert_eq!(amax.to_vec(&stream)?, [1000.0]);
/// # Ok::<(), Error>(())
/// ```
pub type NormForward<'a> = Call<'a, raw::NormForward>;

impl<'a> NormForward<'a> {
    /// `x` is f32, f16 or bf16, and `y` has that type or is FP8. `eps` is added to the mean square
    /// or the variance.
    pub fn new<X: Element, Y: Element>(
        norm: Norm,
        x: View<'a, X>,
        y: ViewMut<'a, Y>,
        eps: f32,
    ) -> Self {
        let mut borrows = Borrows::on(x.device());
        let raw =
            raw::NormForward::new(norm, borrows.add("x", x), borrows.add::<Y, _>("y", y), eps);
        Self { raw, borrows }
    }

    /// Writes `y` over `x`.
    pub fn in_place<X: Element>(norm: Norm, x: ViewMut<'a, X>, eps: f32) -> Self {
        let x = View::<X>::from(x);
        let mut borrows = Borrows::on(x.device());
        let raw = raw::NormForward::new(norm, borrows.add("x", x), borrows.add("y", x), eps);
        Self { raw, borrows }
    }

    /// Adds `residual` to x first, and stores the sum over it.
    pub fn residual_in_place<T: Element>(self, residual: ViewMut<'a, T>) -> Self {
        let mut call = self.residual::<T>(residual);
        call.raw.sum = call.raw.residual;
        call
    }
}

/// The gradients of [`NormForward`].
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let x = Buffer::from_slice(&stream, &[2.0f32, -2.0])?;
/// let rstd = Buffer::from_slice(&stream, &[0.5])?; // from the forward
/// let weight = Buffer::from_slice(&stream, &[1.0f32, 1.0])?;
/// let dy = Buffer::from_slice(&stream, &[4.0f32, 0.0])?;
/// let mut dx = Buffer::<f32>::zeros(&stream, 2)?;
/// let mut dweight = Buffer::<f32>::zeros(&stream, 2)?;
///
/// let shape = [1, 2];
/// let backward =
///     NormBackward::new(Norm::Rms, x.view(shape)?, dy.view(shape)?, &rstd, dx.view_mut(shape)?)
///         .weight(&weight)
///         .dweight(&mut dweight);
/// let mut workspace = Buffer::zeros(&stream, backward.workspace_bytes()?)?;
/// backward.workspace(&mut workspace).launch(&stream)?;
///
/// assert_eq!(dx.to_vec(&stream)?, [1.0, 1.0]);
/// assert_eq!(dweight.to_vec(&stream)?, [4.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
pub type NormBackward<'a> = Call<'a, raw::NormBackward>;

impl<'a> NormBackward<'a> {
    /// `x` is what the forward normalised, which is its `sum` if it had a residual. `dy` is f32,
    /// f16 or bf16, and `x` and `dx` have that type or f32. `dx` is also the residual's gradient.
    pub fn new<X: Element, Dy: Element, Dx: Element>(
        norm: Norm,
        x: View<'a, X>,
        dy: View<'a, Dy>,
        rstd: impl Into<View<'a, f32>>,
        dx: ViewMut<'a, Dx>,
    ) -> Self {
        Self::of(norm, x, dy, rstd.into(), View::<Dx>::from(dx))
    }

    /// Writes `dx` over `dy`.
    pub fn in_place<X: Element, Dy: Element>(
        norm: Norm,
        x: View<'a, X>,
        dy: ViewMut<'a, Dy>,
        rstd: impl Into<View<'a, f32>>,
    ) -> Self {
        let dy = View::<Dy>::from(dy);
        Self::of(norm, x, dy, rstd.into(), dy)
    }

    /// Takes [`dsum`](Self::dsum) from `dx` itself, so the gradient is added to what `dx` holds.
    pub fn dsum_in_place(mut self) -> Self {
        self.raw.dsum = Some(self.raw.dx);
        self
    }

    fn of<X: Element, Dy: Element, Dx: Element>(
        norm: Norm,
        x: View<'a, X>,
        dy: View<'a, Dy>,
        rstd: View<'a, f32>,
        dx: View<'a, Dx>,
    ) -> Self {
        let mut borrows = Borrows::on(x.device());
        let (x, dy) = (borrows.add("x", x), borrows.add("dy", dy));
        let raw = raw::NormBackward::new(
            norm,
            x,
            dy,
            borrows.add("rstd", rstd),
            borrows.add("dx", dx),
        );
        Self { raw, borrows }
    }
}
