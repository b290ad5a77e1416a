//! What the operations should give, in f64, one row at a time. It shares no code with the kernels.
//!
//! Every result is an [`Approx`]: the true value, and how far f32 arithmetic may stray from it.
//! [`compare`] accepts just those outputs that a value in that range rounds to.

mod approx;
mod codec;
mod compare;
mod cross_entropy;
mod fp8;
mod norm;

pub use approx::{Approx, Sum};
pub use codec::{decode, decode_one, encode, encode_one, round};
pub use compare::{Mismatch, compare};
pub use cross_entropy::{LossDefinition, LossRow};
pub use fp8::{amax, fp8_max, row_scale_inv};
pub use norm::{BackwardRow, ForwardRow, NormDefinition, add_residual};
