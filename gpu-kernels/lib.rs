//! The kernels.
#![no_std]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(
        abi_ptx,
        asm_experimental_arch,
        link_llvm_intrinsics,
        nvptx_target_feature,
        stdarch_nvptx
    ),
    allow(internal_features)
)]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

pub mod bench;
pub mod device;
pub mod element;
pub mod entry;
