#![doc = include_str!("README.md")]
#![no_std]
#![warn(missing_docs)]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(link_llvm_intrinsics, nvptx_target_feature, stdarch_nvptx),
    allow(internal_features)
)]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

/// The two halves of a function: its instruction on the GPU, and its stand-in on the host.
macro_rules! either {
    (gpu: $gpu:expr, host: $host:expr $(,)?) => {{
        #[cfg(target_arch = "nvptx64")]
        let result = $gpu;
        #[cfg(not(target_arch = "nvptx64"))]
        let result = $host;
        result
    }};
}

/// Until the end of the block, the simulator's reports name the line that called this function.
macro_rules! blame_caller {
    () => {
        #[cfg(not(target_arch = "nvptx64"))]
        let _caller = crate::machine::Caller::enter();
    };
}

/// Wraps an instruction that only computes: it touches no memory and is safe with any operands.
#[cfg(target_arch = "nvptx64")]
macro_rules! compute {
    ($instruction:literal -> $class:ident $(, $operand_class:ident $operand:expr)*) => {{
        let result;
        // SAFETY: the instruction reads its operands and writes its result, nothing else.
        unsafe {
            core::arch::asm!(
                $instruction, lateout($class) result, $(in($operand_class) $operand,)*
                options(pure, nomem, nostack),
            );
        }
        result
    }};
}

mod atomic;
pub mod cluster;
pub mod convert;
pub mod copy;
pub mod flag;
pub mod global;
pub mod grid;
pub mod hint;
mod kernel;
#[cfg(not(target_arch = "nvptx64"))]
mod launch;
#[cfg(not(target_arch = "nvptx64"))]
pub mod machine;
pub mod math;
pub mod mbarrier;
pub mod mma;
#[doc(hidden)]
pub mod print;
pub mod shared;
mod slice;
#[cfg(not(target_feature = "sm_89"))]
mod soft_fp8;
pub mod thread;
pub mod tma;
pub mod warp;
pub mod wgmma;

pub use atomic::{AtomicAdd, AtomicInteger};
#[doc(hidden)]
pub use kernel::Ignored;
#[cfg(not(target_arch = "nvptx64"))]
pub use launch::{Dim3, Grid, Kernel, Module, TARGETS};
pub use slice::{SharedSlice, Slice, SliceMut};

/// What most kernels use.
pub mod prelude {
    pub use crate::{
        Slice, SliceMut, kernel, math::Real, print_line, shared, shared_array, thread, warp,
    };
}

/// Sixteen bytes, the widest access that one thread can make.
pub type Packet = [u32; 4];

/// The number of threads that run in step, and can exchange registers.
pub const WARP_SIZE: u32 = 32;
