//! RMSNorm and LayerNorm. There are M rows of N columns.

use super::{Call, View, ViewMut, call::Operands};
use crate::{Element, LaunchOptions, Norm, Rounding, raw};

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
        let mut operands = Operands::beside(&x);
        let (x, y) = (operands.matrix("x", x), operands.matrix_mut("y", y));
        let raw = raw::NormForward::new(norm, x, y, eps);
        Self { raw, operands }
    }

    /// Writes `y` over `x`.
    pub fn in_place<X: Element>(norm: Norm, x: ViewMut<'a, X>, eps: f32) -> Self {
        Self::new(norm, x.0, x, eps)
    }

    /// Multiplies by N factors, in x's type or f32.
    pub fn weight<T: Element>(mut self, weight: impl Into<View<'a, T>>) -> Self {
        self.raw.weight = Some(self.operands.array("weight", weight.into()));
        self
    }

    /// Adds this to each weight, in f32. Gemma needs 1.
    pub fn weight_offset(mut self, weight_offset: f32) -> Self {
        self.raw.weight_offset = weight_offset;
        self
    }

    /// Adds N terms, in x's type or f32.
    pub fn bias<T: Element>(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.raw.bias = Some(self.operands.array("bias", bias.into()));
        self
    }

    /// Sets where the result is rounded to x's type.
    pub fn rounding(mut self, rounding: Rounding) -> Self {
        self.raw.rounding = rounding;
        self
    }

    /// Adds this to x first, in x's type or f32. The norm sees the result rounded to the type of
    /// [`sum`](Self::sum), or without one to x's.
    pub fn residual<T: Element>(mut self, residual: View<'a, T>) -> Self {
        self.raw.residual = Some(self.operands.matrix("residual", residual));
        self
    }

    /// Stores `x + residual`, in x's type or f32.
    pub fn sum<T: Element>(mut self, sum: ViewMut<'a, T>) -> Self {
        self.raw.sum = Some(self.operands.matrix_mut("sum", sum));
        self
    }

    /// Adds `residual` to x first, and stores the sum over it.
    pub fn residual_in_place<T: Element>(self, residual: ViewMut<'a, T>) -> Self {
        self.residual(residual.0).sum(residual)
    }

    /// Stores LayerNorm's M means, which its backward needs.
    pub fn mean(mut self, mean: impl Into<ViewMut<'a, f32>>) -> Self {
        self.raw.mean = Some(self.operands.array_mut("mean", mean.into()));
        self
    }

    /// Stores the M values of `1 / sqrt(mean square + eps)`, which the backward needs.
    pub fn rstd(mut self, rstd: impl Into<ViewMut<'a, f32>>) -> Self {
        self.raw.rstd = Some(self.operands.array_mut("rstd", rstd.into()));
        self
    }

    /// Takes row `i` from row `row_indices[i]` of x. There are M indices, i32 or i64, and one that
    /// is out of range gives a row of NaN.
    pub fn row_indices<T: Element>(mut self, row_indices: impl Into<View<'a, T>>) -> Self {
        self.raw.row_indices = Some(self.operands.array("row_indices", row_indices.into()));
        self
    }

    /// Multiplies an FP8 `y` by this one value. An FP8 `y` needs either this or
    /// [`row_scale_inv`](Self::row_scale_inv).
    pub fn scale(mut self, scale: impl Into<View<'a, f32>>) -> Self {
        self.raw.scale = Some(self.operands.array("scale", scale.into()));
        self
    }

    /// Stores `1 / scale`.
    pub fn scale_inv(mut self, scale_inv: impl Into<ViewMut<'a, f32>>) -> Self {
        self.raw.scale_inv = Some(self.operands.array_mut("scale_inv", scale_inv.into()));
        self
    }

    /// Scales each row of an FP8 `y` to fill its range, and stores the M factors that undo that.
    pub fn row_scale_inv(mut self, row_scale_inv: impl Into<ViewMut<'a, f32>>) -> Self {
        self.raw.row_scale_inv = Some(
            self.operands
                .array_mut("row_scale_inv", row_scale_inv.into()),
        );
        self
    }

    /// For an FP8 `y`, raises this one value to `max |y|`, before scaling and without NaN.
    pub fn amax(mut self, amax: impl Into<ViewMut<'a, f32>>) -> Self {
        self.raw.amax = Some(self.operands.array_mut("amax", amax.into()));
        self
    }

    /// Stores an FP8 `y` again, as N rows of M columns.
    pub fn transposed<T: Element>(mut self, transposed: ViewMut<'a, T>) -> Self {
        self.raw.transposed = Some(self.operands.matrix_mut("transposed", transposed));
        self
    }

    /// Sets how the GPU is used.
    pub fn options(mut self, options: LaunchOptions) -> Self {
        self.raw.options = options;
        self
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
        let mut operands = Operands::beside(&x);
        let raw = raw::NormBackward::new(
            norm,
            operands.matrix("x", x),
            operands.matrix("dy", dy),
            operands.array("rstd", rstd.into()),
            operands.matrix_mut("dx", dx),
        );
        Self { raw, operands }
    }

    /// Writes `dx` over `dy`.
    pub fn in_place<X: Element, Dy: Element>(
        norm: Norm,
        x: View<'a, X>,
        dy: ViewMut<'a, Dy>,
        rstd: impl Into<View<'a, f32>>,
    ) -> Self {
        Self::new(norm, x, dy.0, rstd, dy)
    }

    /// Gives the forward's means, which LayerNorm must have.
    pub fn mean(mut self, mean: impl Into<View<'a, f32>>) -> Self {
        self.raw.mean = Some(self.operands.array("mean", mean.into()));
        self
    }

    /// Gives the forward's weight.
    pub fn weight<T: Element>(mut self, weight: impl Into<View<'a, T>>) -> Self {
        self.raw.weight = Some(self.operands.array("weight", weight.into()));
        self
    }

    /// Gives the forward's weight offset.
    pub fn weight_offset(mut self, weight_offset: f32) -> Self {
        self.raw.weight_offset = weight_offset;
        self
    }

    /// Gives the forward's rounding.
    pub fn rounding(mut self, rounding: Rounding) -> Self {
        self.raw.rounding = rounding;
        self
    }

    /// Adds the gradient of the forward's `sum` into `dx`. It has dy's type or f32.
    pub fn dsum<T: Element>(mut self, dsum: View<'a, T>) -> Self {
        self.raw.dsum = Some(self.operands.matrix("dsum", dsum));
        self
    }

    /// Takes [`dsum`](Self::dsum) from `dx` itself, so the gradient is added to what `dx` holds.
    pub fn dsum_in_place(mut self) -> Self {
        self.raw.dsum = Some(self.raw.dx);
        self
    }

    /// Stores the weight's gradient, in dy's type or f32.
    pub fn dweight<T: Element>(mut self, dweight: impl Into<ViewMut<'a, T>>) -> Self {
        self.raw.dweight = Some(self.operands.array_mut("dweight", dweight.into()));
        self
    }

    /// Stores the bias's gradient, in dy's type or f32.
    pub fn dbias<T: Element>(mut self, dbias: impl Into<ViewMut<'a, T>>) -> Self {
        self.raw.dbias = Some(self.operands.array_mut("dbias", dbias.into()));
        self
    }

    /// Lends at least [`workspace_bytes`](Call::workspace_bytes) of scratch memory.
    pub fn workspace(mut self, workspace: impl Into<ViewMut<'a, u8>>) -> Self {
        self.raw.workspace = Some(self.operands.array_mut("workspace", workspace.into()));
        self
    }

    /// Sets how the GPU is used.
    pub fn options(mut self, options: LaunchOptions) -> Self {
        self.raw.options = options;
        self
    }
}
