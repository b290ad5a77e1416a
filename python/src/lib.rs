//! The native half of the Python package: it describes tensors to the raw interface.
//!
//! Tensors are read through DLPack and made through Python, so nothing here links libtorch, and one
//! build serves every version of PyTorch from 2.10 on.

mod call;
mod dlpack;
mod error;
mod kernel;
mod layout;
mod route;
mod torch;
mod tuning;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        kernel::Kernel,
        route::{are_companions, directness},
        torch::is_watched,
        tuning::{Tuning, set_tuning},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
