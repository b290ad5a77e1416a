//! The kernels of rowfuse: a folder for each operation, with its arguments, bodies and entries.
//!
//! The crate is compiled twice: to PTX, and for the host, which takes the argument structs from it and
//! can run the same bodies on a simulator. It is a part of rowfuse's implementation, and may change in
//! any release.
#![no_std]

mod activation;
pub mod cast_fp8;
pub mod cross_entropy;
pub mod divergence;
pub mod experts;
pub mod fp8;
pub mod fused_backward;
pub mod gated_norm;
pub mod glu;
pub mod head;
pub mod linear;
pub mod linear_glu;
pub mod log_probs;
pub mod modulated_norm;
pub mod norm;
pub mod rescale;
pub mod rope;
pub mod routing;
