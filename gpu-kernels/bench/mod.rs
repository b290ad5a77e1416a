//! The kernels of the benchmark: its data, its ceiling and its unfused baseline.
