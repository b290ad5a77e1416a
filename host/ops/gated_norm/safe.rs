//! The builders of the gated norm. Their optional operands come from the declarations in `raw`.

use super::raw;
use crate::safe::{Borrows, Call};
use rowfuse_runtime::{Element, View, ViewMut};

/// RMSNorm times `silu(gate)`, which may also come first.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let x = Buffer::from_slice(&stream, &[1.0f32, 1.0, 7.0, 7.0])?;
/// let gate = Buffer::from_slice(&stream, &[1.0f32; 4])?;
/// let mut y = Buffer::<f32>::zeros(&stream, 4)?;
///
/// GatedNorm::new(x.view([1, 4])?, gate.view([1, 4])?, y.view_mut([1, 4])?, 0.0)
///     .groups(2)
///     .launch(&stream)?;
/// assert!(y.to_vec(&stream)?.iter().all(|y| (y - 0.731059).abs() < 1e-6));
/// # Ok::<(), Error>(())
/// ```
pub type GatedNorm<'a> = Call<'a, raw::GatedNorm>;

impl<'a> GatedNorm<'a> {
    /// The matrices are f32, f16 or bf16. `eps` is added to the mean square.
    pub fn new<T: Element>(x: View<'a, T>, gate: View<'a, T>, y: ViewMut<'a, T>, eps: f32) -> Self {
        let mut borrows = Borrows::on(x.device());
        let (x, gate) = (borrows.add("x", x), borrows.add("gate", gate));
        let raw = raw::GatedNorm::new(x, gate, borrows.add::<T, _>("y", y), eps);
        Self { raw, borrows }
    }
}

/// The gradients of [`GatedNorm`]. That of the weight needs a workspace, as in
/// [`NormBackward`](crate::NormBackward).
pub type GatedNormBackward<'a> = Call<'a, raw::GatedNormBackward>;

impl<'a> GatedNormBackward<'a> {
    /// The last argument receives the gradients of `x` and of `gate`.
    pub fn new<T: Element>(
        x: View<'a, T>,
        gate: View<'a, T>,
        dy: View<'a, T>,
        rstd: impl Into<View<'a, f32>>,
        [dx, dgate]: [ViewMut<'a, T>; 2],
    ) -> Self {
        let mut borrows = Borrows::on(x.device());
        let raw = raw::GatedNormBackward::new(
            borrows.add("x", x),
            borrows.add("gate", gate),
            borrows.add("dy", dy),
            borrows.add("rstd", rstd),
            borrows.add::<T, _>("dx", dx),
            borrows.add::<T, _>("dgate", dgate),
        );
        Self { raw, borrows }
    }
}
