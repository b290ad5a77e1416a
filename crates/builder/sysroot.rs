//! Compiles `core` for the GPU, once for each compiler.

use crate::{Result, cached, digest, run, rust_src, rustc};
use std::{
    fs,
    path::{Path, PathBuf},
};

pub const TARGET: &str = "nvptx64-nvidia-cuda";

/// What `core` and every crate on top of it must agree on.
pub const COMMON_FLAGS: [&str; 3] = [
    // Each unit of code gets its own copy of what it calls, so that everything can be inlined.
    "-Zcross-crate-inline-threshold=always",
    // A panic is a trap.
    "-Zunstable-options",
    "-Cpanic=immediate-abort",
];

/// A folder for `--sysroot`, with `core` and an empty `compiler_builtins`.
pub fn build(cache: &Path) -> Result<PathBuf> {
    let key = digest((run(rustc().arg("-vV"))?, COMMON_FLAGS));
    cached(cache.join(format!("sysroot-{key}")), |sysroot| {
        let libraries = sysroot.join("lib/rustlib").join(TARGET).join("lib");
        fs::create_dir_all(&libraries)?;
        let core = rust_src::find(cache)?.join("core/src/lib.rs");
        let builtins = sysroot.join("compiler_builtins.rs");
        let empty = "#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]";
        fs::write(&builtins, empty)?;
        for (name, source) in [("core", core), ("compiler_builtins", builtins)] {
            run(rustc()
                .env("RUSTC_BOOTSTRAP", "1")
                .args(["--target", TARGET, "--edition=2024", "-Copt-level=3"])
                .args(COMMON_FLAGS)
                .args(["--crate-type=rlib", "--cap-lints=allow"])
                .args(["--crate-name", name, "--out-dir"])
                .args([&libraries, &source])
                .arg("--sysroot")
                .arg(sysroot))?;
        }
        Ok(())
    })
}
