//! The builder of a product.

use super::raw;
use crate::safe::{Borrows, Call};
use rowfuse_runtime::{Element, View, ViewMut};

/// `y = x · weightᵀ + bias`, on the tensor cores.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let x = Buffer::from_slice(&stream, &[1.0, 2.0, 3.0].map(bf16::from_f32))?;
/// let weight = Buffer::from_slice(&stream, &[1.0, 1.0, 1.0, 0.0, 0.0, -1.0].map(bf16::from_f32))?;
/// let mut y = Buffer::<f32>::zeros(&stream, 2)?;
/// Linear::new(x.view([1, 3])?, weight.view([2, 3])?, y.view_mut([1, 2])?).launch(&stream)?;
/// assert_eq!(y.to_vec(&stream)?, [6.0, -3.0]);
/// # Ok::<(), Error>(())
/// ```
pub type Linear<'a> = Call<'a, raw::Linear>;

impl<'a> Linear<'a> {
    /// `x` and `weight` are f16 or bf16, and `y` has that type or f32.
    pub fn new<T: Element, Y: Element>(
        x: View<'a, T>,
        weight: View<'a, T>,
        y: ViewMut<'a, Y>,
    ) -> Self {
        let mut borrows = Borrows::on(x.device());
        let (x, weight) = (borrows.add("x", x), borrows.add("weight", weight));
        let raw = raw::Linear::new(x, weight, borrows.add::<Y, _>("y", y));
        Self { raw, borrows }
    }
}
