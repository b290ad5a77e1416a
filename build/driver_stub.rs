//! Builds a `libcuda.a` whose functions bind to the real driver at their first call.
//!
//! cust links `-lcuda`. Against the real library, a program could be neither built nor started
//! on a machine with no driver. Every function of the driver has a stub, so a program may make
//! driver calls of its own beside ours.

use crate::{Result, run, rustc};
use std::{env, fs, path::Path};

pub fn build(out: &Path) -> Result<()> {
    let target = env::var("TARGET")?;
    if !target.starts_with("x86_64-unknown-linux") {
        // The stubs are x86-64 assembly. Other targets link the driver in the usual way.
        return Ok(());
    }
    let names = include_str!("driver_functions.txt");
    let source = out.join("driver_stub.rs");
    let binder = include_str!("lazy_binding.rs");
    fs::write(&source, format!("{binder}\nstubs! {{ {names} }}\n"))?;
    // An rlib is an archive of object files, which is all that the linker asks of a static library.
    run(rustc()
        .args(["--edition=2024", "--crate-type=rlib", "--target", &target])
        .args(["-Copt-level=2", "-Cpanic=abort", "-Ccodegen-units=1"])
        .args(["-Cembed-bitcode=no", "-o"])
        .args([out.join("libcuda.a"), source]))?;
    println!("cargo::rustc-link-search=native={}", out.display());
    Ok(())
}
