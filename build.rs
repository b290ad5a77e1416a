//! Compiles `gpu-kernels` to PTX, which `host/lib.rs` embeds.

fn main() {
    rowfuse_builder::build_dependency("gpu-kernels");
}
