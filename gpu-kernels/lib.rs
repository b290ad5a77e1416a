//! The kernels of rowfuse. The build compiles this crate twice: to PTX, and for the host, which
//! takes the argument structs from it and can run the same bodies on a simulator.
//!
//! Each layer uses only those above it:
//!
//! | Modules | What they hold |
//! |---|---|
//! | [`device`] | The hardware: one function for each instruction |
//! | [`element`], [`vector`] | Storage formats, and arithmetic on 16 bytes' worth of values |
//! | [`reduce`], [`softmax`] | Reductions over a warp, a block or a cluster |
//! | [`row`] | Teams of threads, views of operands, and rows kept on chip |
//! | [`norm`], [`cross_entropy`], [`transpose`] | The kernel bodies, in safe Rust |
//! | [`entry`], [`entries`] | The table that makes PTX entries and host descriptors of them |
//!
//! [`bench`](mod@bench) holds the benchmark's own kernels, and [`guide`] those of the guide, which
//! are the place to start reading.
//!
//! This crate is a part of rowfuse's implementation, and may change in any release.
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
pub mod cross_entropy;
pub mod device;
pub mod element;
pub mod entries;
pub mod entry;
pub mod guide;
pub mod norm;
mod pins;
pub mod reduce;
pub mod row;
pub mod softmax;
pub mod transpose;
pub mod vector;
