//! Fused norms, cross-entropy, GLU and RoPE for [candle](candle_core), with their gradients.
//!
//! The paths and signatures are those of `candle_nn`, so a model changes only the crate's name:
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{VarBuilder, VarMap};
//!
//! let device = Device::cuda_if_available(0)?;
//! let variables = VarMap::new();
//! let builder = VarBuilder::from_varmap(&variables, DType::F32, &device);
//! let norm = rowfuse_candle::rms_norm(2, 1e-6, builder.pp("norm"))?;
//!
//! let logits = norm.forward(&Tensor::new(&[[3f32, 4.0]], &device)?)?;
//! let loss = rowfuse_candle::loss::cross_entropy(&logits, &Tensor::new(&[1u32], &device)?)?;
//! assert!(loss.backward()?.get(norm.weight()).is_some());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! CUDA tensors of f32, f16 and bf16 run rowfuse's kernels, on candle's stream and in its memory.
//! Other devices, and f64, get the same formulas from candle's own operations.
//!
//! # Features
//! - `cuda` turns on candle's, and is needed for CUDA tensors.
//! - `sim` adds `on_simulator`, which runs the kernels on CPU tensors.
#![warn(missing_docs)]

mod call;
mod checks;
mod device;
mod glu;
pub mod loss;
mod memory;
mod modules;
mod node;
mod norm;
mod products;
pub mod rotary_emb;
mod unfused;

#[cfg(feature = "sim")]
pub use device::on_simulator;
pub use modules::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};

pub mod ops {
    //! Norms and gates, as functions of tensors.

    pub use crate::glu::{glu, swiglu};
    pub use crate::norm::{layer_norm, rms_norm};
    pub use crate::products::linear_glu;
}
