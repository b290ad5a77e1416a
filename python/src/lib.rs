//! The native half of the Python package: it describes tensors to the raw interface.
//!
//! Tensors are read through DLPack and made through Python, so nothing here links libtorch, and one
//! build serves every version of PyTorch from 2.10 on.

// Python passes positional arguments fastest, and a call has many operands.
#![allow(clippy::too_many_arguments)]

mod call;
mod cross_entropy;
mod dlpack;
mod error;
mod layout;
mod norm;
mod operation;
mod options;
mod shortcut;
mod torch;
mod tuning;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        cross_entropy::{cross_entropy, cross_entropy_backward},
        norm::{norm_backward, norm_forward, norm_forward_fp8},
        operation::Operation,
        shortcut::{norm_backward_shortcut, norm_shortcut, rope_shortcut},
        torch::is_watched,
        tuning::{Tuning, set_tuning},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
