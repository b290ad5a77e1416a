//! Compiled twice: to PTX by `build.rs`, and for the host, which launches or simulates the kernels.
#![no_std]

pub mod checksum;
pub mod histogram;
pub mod product;
pub mod softmax;
pub mod squared_relu;
pub mod transpose;
pub mod vector;
