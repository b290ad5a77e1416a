#!/usr/bin/env bash
# Builds rowfuse-runtime for aarch64 with no CUDA toolkit, and runs its stand-in driver under qemu.
# It needs micromamba on x86-64, and installs the rest into a temporary folder.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A compiler comes too: a `std` fits only its own version, and conda-forge's is behind ours.
target=aarch64-unknown-linux-gnu
micromamba create --yes --quiet --prefix "$work/env" --override-channels --channel conda-forge \
    rust=1.94 "rust-std-$target=1.94" \
    gcc_impl_linux-aarch64 sysroot_linux-aarch64=2.28 qemu-execve-aarch64
bin=$work/env/bin
gcc=$bin/aarch64-conda-linux-gnu-gcc

export RUSTC=$bin/rustc CARGO_TARGET_DIR=$work/target
# What we use of Rust 1.95.
export RUSTC_BOOTSTRAP=1 RUSTFLAGS='-Zcrate-attr=feature(cfg_select) --cap-lints=allow'
export CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=$gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$bin/qemu-execve-aarch64
export QEMU_LD_PREFIX=$work/env/aarch64-conda-linux-gnu/sysroot
run() {
    "$bin/cargo" test --quiet --locked --ignore-rust-version --target "$target" \
        -p rowfuse-runtime --test stand_in -- --ignored "$1"
}

# Conda keeps libgcc_s outside the sysroot. The mock driver joins it for the second test.
mkdir "$work/lib"
cp "$("$gcc" -print-file-name=libgcc_s.so.1)" "$work/lib"
export QEMU_SET_ENV=LD_LIBRARY_PATH=$work/lib
run with_no_driver
"$gcc" -shared -fPIC -o "$work/lib/libcuda.so.1" crates/runtime/tests/stand_in/driver.c
run with_a_driver
