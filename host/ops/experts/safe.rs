//! The builders of a layer of experts.

use super::raw;
use crate::{
    Activation,
    ops::routing,
    safe::{Borrows, Call},
};
use rowfuse_runtime::{Element, View, ViewMut};
use rowfuse_tiles::{PANEL, SCALED_BLOCK};
use serde::Deserialize;

/// How many experts there are, and how their weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ExpertLayout {
    /// From 1 to 8192.
    pub experts: usize,
    /// Says that an expert's `gate_up` is H x 2I, and its `down` I x H.
    pub transposed: bool,
    /// Says that gates and ups alternate along 2I.
    pub interleaved: bool,
    /// Casts the factors of every product as [`CastFp8`](crate::raw::CastFp8) does. What is kept of
    /// interleaved gates and ups then stays interleaved.
    #[serde(default)]
    pub fp8: bool,
}

impl ExpertLayout {
    /// The usual layout.
    pub fn new(experts: usize) -> Self {
        Self {
            experts,
            transposed: false,
            interleaved: false,
            fp8: false,
        }
    }

    /// The rows that the forward keeps, for T times K choices. Each expert's are padded to 64, or in FP8 to 128.
    pub fn slots(&self, choices: usize) -> usize {
        routing::capacity(choices, self.experts, self.step())
    }

    /// The slots in one step of a weight's gradient.
    pub(super) fn step(&self) -> u32 {
        if self.fp8 { SCALED_BLOCK } else { PANEL }
    }
}

/// The operands that both directions have.
pub struct ExpertOperands<'a, T, I, W> {
    /// T x H, in f16 or bf16.
    pub x: View<'a, T>,
    /// T x K with no gaps, in i32 or i64.
    pub indices: View<'a, I>,
    /// T x K, in x's type or f32.
    pub weights: View<'a, W>,
    /// 2I x H for each expert.
    pub gate_up: View<'a, T>,
    /// H x I for each expert.
    pub down: View<'a, T>,
}

/// A layer of gated experts, on Hopper.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let filled = |value, len| Buffer::from_slice(&stream, &vec![bf16::from_f32(value); len]);
/// // Two experts with eight gates of width 8, and a token that chooses the second.
/// let (x, gate_up, down) = (filled(1.0, 8)?, filled(2.0, 256)?, filled(1.0, 128)?);
/// let (indices, weights) = (Buffer::from_slice(&stream, &[1])?, Buffer::from_slice(&stream, &[0.5f32])?);
/// let operands = ExpertOperands {
///     x: x.view([1, 8])?,
///     indices: indices.view([1, 1])?,
///     weights: weights.view([1, 1])?,
///     gate_up: gate_up.view([32, 8])?,
///     down: down.view([16, 8])?,
/// };
/// let mut y = Buffer::<bf16>::zeros(&stream, 8)?;
/// let call = Experts::new(ExpertLayout::new(2), Activation::Silu, operands, y.view_mut([1, 8])?);
/// let mut workspace = Buffer::<u8>::zeros(&stream, call.workspace_bytes()?)?;
/// call.workspace(&mut workspace).launch(&stream)?;
/// assert_eq!(y.to_vec(&stream)?, [bf16::from_f32(1024.0); 8]);
/// # Ok::<(), Error>(())
/// ```
pub type Experts<'a> = Call<'a, raw::Experts>;

impl<'a> Experts<'a> {
    /// `y` is like `x`.
    pub fn new<T: Element, I: Element, W: Element>(
        layout: ExpertLayout,
        activation: Activation,
        operands: ExpertOperands<'a, T, I, W>,
        y: ViewMut<'a, T>,
    ) -> Self {
        let mut borrows = Borrows::on(operands.x.device());
        let raw = raw::Experts::new(
            layout,
            activation,
            borrows.add("x", operands.x),
            borrows.add("indices", operands.indices),
            borrows.add("weights", operands.weights),
            borrows.add("gate_up", operands.gate_up),
            borrows.add("down", operands.down),
            borrows.add::<T, _>("y", y),
        );
        Self { raw, borrows }
    }
}

/// The gradients of [`Experts`], from what it has `kept`.
pub type ExpertsBackward<'a> = Call<'a, raw::ExpertsBackward>;

impl<'a> ExpertsBackward<'a> {
    /// Each gradient that is wanted has a method of its name.
    pub fn new<T: Element, I: Element, W: Element>(
        layout: ExpertLayout,
        activation: Activation,
        operands: ExpertOperands<'a, T, I, W>,
        kept: View<'a, T>,
        dy: View<'a, T>,
    ) -> Self {
        let mut borrows = Borrows::on(operands.x.device());
        let raw = raw::ExpertsBackward::new(
            layout,
            activation,
            borrows.add("x", operands.x),
            borrows.add("indices", operands.indices),
            borrows.add("weights", operands.weights),
            borrows.add("gate_up", operands.gate_up),
            borrows.add("down", operands.down),
            borrows.add("kept", kept),
            borrows.add("dy", dy),
        );
        Self { raw, borrows }
    }
}
