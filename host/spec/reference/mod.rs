//! The arithmetic of the references, in f64. They share no code with the kernels.
//!
//! Every result is an [`Approx`]: the true value, and how far f32 arithmetic may stray from it.
//! `compare` accepts just those outputs that a value in that range rounds to.

mod approx;
mod codec;
mod compare;
mod dense;
mod fp8;
#[cfg(test)]
pub mod slopes;

pub use approx::{Approx, Sum};
pub use codec::{decode, decode_one, encode, encode_one, round};
pub use compare::{Mismatch, compare};
pub use dense::Dense;
pub use fp8::Scaled;
