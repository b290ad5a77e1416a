//! A folder for each operation. `catalog.rs` says what each must hold.

pub mod cross_entropy;
pub mod log_probs;
pub mod norm;
