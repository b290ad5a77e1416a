//! A folder for each operation. `catalog.rs` says what each must hold. The files are what several share.

mod block_scales;
pub mod cross_entropy;
pub mod divergence;
pub mod experts;
mod fused_backward;
pub mod gated_norm;
pub mod glu;
pub mod head;
pub mod linear;
pub mod linear_fp8;
pub mod linear_glu;
pub mod log_probs;
pub mod modulated_norm;
pub mod norm;
pub mod rescale;
pub mod rope;
mod routing;
