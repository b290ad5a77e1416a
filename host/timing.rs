//! Timing on the GPU.
