//! The native half of the Python package: it describes tensors to the raw interface, and takes
//! the steps for which Python is too slow.
//!
//! Tensors are read through DLPack and made through Python, so nothing here links libtorch, and one
//! build serves every version of PyTorch from 2.10 on.

mod bundle;
mod call;
mod dlpack;
mod error;
mod kernel;
mod layout;
mod lazy;
mod lookup;
mod module;
mod norm;
mod rotary;
mod route;
mod saving;
mod scope;
mod torch;
mod tuning;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        bundle::{Bundle, Slots},
        call::has_wgmma,
        kernel::Kernel,
        lazy::Lazy,
        module::{has_no_obstacle, is_our_norm, usual_operands},
        norm::{NormNode, UsualNorm},
        rotary::{are_of_one_node, rotary_arguments, rotate_rows, up_to_its_norm},
        route::{directness, joined_work, linear_directness, rope_directness},
        saving::{checkpoints_pack, first_modified, save, saved_tensor_hooks},
        scope::UsualSteps,
        torch::is_watched,
        tuning::{Tuning, set_tuning},
    };

    #[pymodule_export]
    const STOP: u64 = rowfuse::raw::Array::STOP.address;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
