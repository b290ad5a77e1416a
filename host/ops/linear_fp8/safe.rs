//! The builders of a product in FP8, and of its casts.

use super::raw;
use crate::{
    Activation,
    safe::{Borrows, Call},
};
use rowfuse_runtime::{E4M3, Element, View, ViewMut};
use rowfuse_tiles::SCALED_BLOCK;
use serde::Deserialize;

/// Which values of a factor in FP8 share a scale. The scales have a row for each 128 columns of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scaling {
    /// 128 in a row. The scales have a column for each row, padded to a multiple of 128.
    #[default]
    Rows,
    /// 128 x 128. The scales have a column for each 128 rows, padded to a multiple of 4.
    Blocks,
}

impl Scaling {
    /// The sizes of the values and of the scales, for a matrix of this size. Zeros pad its rows to a
    /// multiple of 16.
    pub fn sizes(self, [rows, columns]: [usize; 2]) -> [[usize; 2]; 2] {
        let block = SCALED_BLOCK as usize;
        let scales = match self {
            Self::Rows => rows.div_ceil(block).saturating_mul(block),
            Self::Blocks => rows.div_ceil(block).next_multiple_of(4),
        };
        let padded = columns.div_ceil(16).saturating_mul(16);
        [[rows, padded], [columns.div_ceil(block), scales]]
    }
}

/// `y = x · weightᵀ + bias` of two factors in FP8, on Hopper.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let cast = |value, scaling: Scaling| {
///     let matrix = Buffer::from_slice(&stream, &[bf16::from_f32(value); 64])?;
///     let [size, of_scales] = scaling.sizes([8, 8]);
///     let mut values = Buffer::<E4M3>::zeros(&stream, size[0] * size[1])?;
///     let mut scales = Buffer::<f32>::zeros(&stream, of_scales[0] * of_scales[1])?;
///     let call = CastFp8::new(matrix.view([8, 8])?).scaling(scaling);
///     call.y(values.view_mut(size)?).scales(scales.view_mut(of_scales)?).launch(&stream)?;
///     Ok::<_, Error>((values, scales))
/// };
/// let (x, weight) = (cast(3.0, Scaling::Rows)?, cast(1024.0, Scaling::Blocks)?);
/// let x = (x.0.view([8, 16])?, x.1.view([1, 128])?);
/// let weight = (weight.0.view([8, 16])?, weight.1.view([1, 4])?);
/// let mut y = Buffer::<f32>::zeros(&stream, 64)?;
/// LinearFp8::new(x, weight, y.view_mut([8, 8])?).launch(&stream)?;
/// assert_eq!(y.to_vec(&stream)?, [24576.0; 64]);
/// # Ok::<(), Error>(())
/// ```
pub type LinearFp8<'a> = Call<'a, raw::LinearFp8>;

impl<'a> LinearFp8<'a> {
    /// Each factor is its values and its scales.
    pub fn new<Y: Element>(
        x: (View<'a, E4M3>, View<'a, f32>),
        weight: (View<'a, E4M3>, View<'a, f32>),
        y: ViewMut<'a, Y>,
    ) -> Self {
        let mut borrows = Borrows::on(x.0.device());
        let raw = raw::LinearFp8::new(
            borrows.add("x", x.0),
            borrows.add("x_scales", x.1),
            borrows.add("weight", weight.0),
            borrows.add("weight_scales", weight.1),
            borrows.add::<Y, _>("y", y),
        );
        Self { raw, borrows }
    }
}

/// Makes the factors of a [`LinearFp8`].
pub type CastFp8<'a> = Call<'a, raw::CastFp8>;

impl<'a> CastFp8<'a> {
    /// Each output that is wanted has a method of its name.
    pub fn new<T: Element>(x: View<'a, T>) -> Self {
        let mut borrows = Borrows::on(x.device());
        let raw = raw::CastFp8::new(borrows.add("x", x));
        Self { raw, borrows }
    }
}

/// The gradients of the gate and of up, and the factors that are made of them.
pub type GluBackwardFp8<'a> = Call<'a, raw::GluBackwardFp8>;

impl<'a> GluBackwardFp8<'a> {
    /// All are f16, or all bf16.
    pub fn new<T: Element>(
        activation: Activation,
        [gate, up]: [View<'a, T>; 2],
        dy: View<'a, T>,
        [dgate, dup]: [ViewMut<'a, T>; 2],
    ) -> Self {
        let mut borrows = Borrows::on(gate.device());
        let raw = raw::GluBackwardFp8::new(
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
