//! The builders of a gated product.

use super::raw;
use crate::{
    Activation,
    safe::{Borrows, Call},
};
use rowfuse_runtime::{Element, View, ViewMut};

/// `y = activation(x · gate_weightᵀ) * (x · up_weightᵀ)`, as one product on Hopper.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let filled = |value, len| Buffer::from_slice(&stream, &vec![bf16::from_f32(value); len]);
/// let (x, gate_weight, up_weight) = (filled(1.0, 8)?, filled(4.0, 64)?, filled(0.25, 64)?);
/// let mut y = Buffer::<bf16>::zeros(&stream, 8)?;
/// let weights = [gate_weight.view([8, 8])?, up_weight.view([8, 8])?];
/// LinearGlu::new(Activation::Silu, x.view([1, 8])?, weights, y.view_mut([1, 8])?).launch(&stream)?;
/// assert_eq!(y.to_vec(&stream)?, [bf16::from_f32(64.0); 8]);
/// # Ok::<(), Error>(())
/// ```
pub type LinearGlu<'a> = Call<'a, raw::LinearGlu>;

impl<'a> LinearGlu<'a> {
    /// All are f16, or all bf16.
    pub fn new<T: Element>(
        activation: Activation,
        x: View<'a, T>,
        [gate_weight, up_weight]: [View<'a, T>; 2],
        y: ViewMut<'a, T>,
    ) -> Self {
        let mut borrows = Borrows::on(x.device());
        let raw = raw::LinearGlu::new(
            activation,
            borrows.add("x", x),
            borrows.add("gate_weight", gate_weight),
            borrows.add("up_weight", up_weight),
            borrows.add::<T, _>("y", y),
        );
        Self { raw, borrows }
    }
}

/// The gradients of the gate and of up, from that of the down projection's result.
pub type LinearGluBackward<'a> = Call<'a, raw::LinearGluBackward>;

impl<'a> LinearGluBackward<'a> {
    /// All are f16, or all bf16.
    pub fn new<T: Element>(
        activation: Activation,
        dy: View<'a, T>,
        down_weight: View<'a, T>,
        [gate, up]: [View<'a, T>; 2],
        [dgate, dup]: [ViewMut<'a, T>; 2],
    ) -> Self {
        let mut borrows = Borrows::on(dy.device());
        let raw = raw::LinearGluBackward::new(
            activation,
            borrows.add("dy", dy),
            borrows.add("down_weight", down_weight),
            borrows.add("gate", gate),
            borrows.add("up", up),
            borrows.add::<T, _>("dgate", dgate),
            borrows.add::<T, _>("dup", dup),
        );
        Self { raw, borrows }
    }
}
