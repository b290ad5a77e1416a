//! The kernels of the benchmark: its data, its ceiling and its unfused baseline.
//!
//! They share nothing of the row layer but its element types with the kernels that they measure and check, so a fault or
//! a slow path there cannot hide by showing up on both sides.

pub mod ceiling;
pub mod data;
pub mod unfused;
pub mod view;
