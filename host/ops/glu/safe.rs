//! The builders of the gated linear units. Their optional operands come from the declarations in `raw`.

pub use super::settings::Activation;

use super::raw;
use crate::safe::{Borrows, Call};
use rowfuse_runtime::{Element, View, ViewMut};

/// `y = activation(gate) * up`.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// // Two rows, each a gate and then `up`.
/// let packed = Buffer::from_slice(&stream, &[0.0f32, 2.0, 0.0, 6.0])?;
/// let half = |offset| packed.view(Layout::new(2, 1).with_row_stride(2).with_offset(offset));
/// let [mut y, mut dgate, mut dup] = [(); 3].map(|()| Buffer::<f32>::zeros(&stream, 2).unwrap());
///
/// Glu::new(Activation::Silu, half(0)?, half(1)?, y.view_mut([2, 1])?).launch(&stream)?;
/// assert_eq!(y.to_vec(&stream)?, [0.0, 0.0]);
///
/// let dy = Buffer::from_slice(&stream, &[1.0f32, 1.0])?;
/// let gradients = [dgate.view_mut([2, 1])?, dup.view_mut([2, 1])?];
/// GluBackward::new(Activation::Silu, half(0)?, half(1)?, dy.view([2, 1])?, gradients).launch(&stream)?;
/// assert_eq!(dgate.to_vec(&stream)?, [1.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
pub type Glu<'a> = Call<'a, raw::Glu>;

impl<'a> Glu<'a> {
    /// `gate` and `up` are f32, f16 or bf16, and `y` has that type or is FP8.
    pub fn new<T: Element, Y: Element>(
        activation: Activation,
        gate: View<'a, T>,
        up: View<'a, T>,
        y: ViewMut<'a, Y>,
    ) -> Self {
        let mut borrows = Borrows::on(gate.device());
        let (gate, up) = (borrows.add("gate", gate), borrows.add("up", up));
        let raw = raw::Glu::new(activation, gate, up, borrows.add::<Y, _>("y", y));
        Self { raw, borrows }
    }
}

/// The gradients of [`Glu`], whose example shows it.
pub type GluBackward<'a> = Call<'a, raw::GluBackward>;

impl<'a> GluBackward<'a> {
    /// The last argument receives the gradients of `gate` and of `up`.
    pub fn new<T: Element>(
        activation: Activation,
        gate: View<'a, T>,
        up: View<'a, T>,
        dy: View<'a, T>,
        [dgate, dup]: [ViewMut<'a, T>; 2],
    ) -> Self {
        let mut borrows = Borrows::on(gate.device());
        let raw = raw::GluBackward::new(
            activation,
            borrows.add("gate", gate),
            borrows.add("up", up),
            borrows.add("dy", dy),
            borrows.add::<T, _>("dgate", dgate),
            borrows.add::<T, _>("dup", dup),
        );
        Self { raw, borrows }
    }
}
