//! The builder of a rescaling.

use super::raw;
use crate::safe::{Borrows, Call};
use rowfuse_runtime::{Element, View, ViewMut};

/// `y = x * factor`, where the factor is one value on the device.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let (x, factor) = (Buffer::from_slice(&stream, &[2.0f32, 6.0])?, Buffer::from_slice(&stream, &[0.5])?);
/// let mut y = Buffer::<bf16>::zeros(&stream, 2)?;
/// Rescale::new(x.view([1, 2])?, &factor, y.view_mut([1, 2])?).launch(&stream)?;
/// assert_eq!(y.to_vec(&stream)?, [1.0, 3.0].map(bf16::from_f32));
/// # Ok::<(), Error>(())
/// ```
pub type Rescale<'a> = Call<'a, raw::Rescale>;

impl<'a> Rescale<'a> {
    /// `y` is f32, f16 or bf16, and `x` has that type or f32.
    pub fn new<X: Element, Y: Element>(
        x: View<'a, X>,
        factor: impl Into<View<'a, f32>>,
        y: ViewMut<'a, Y>,
    ) -> Self {
        let mut borrows = Borrows::on(x.device());
        let (x, factor) = (borrows.add("x", x), borrows.add("factor", factor));
        let raw = raw::Rescale::new(x, factor, borrows.add::<Y, _>("y", y));
        Self { raw, borrows }
    }
}
