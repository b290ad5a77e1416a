//! The kernels that only the `rowfuse` program and the guide use. The guide's are the place to start
//! reading. This crate may change in any release.
#![no_std]

pub mod bench;
pub mod guide;
