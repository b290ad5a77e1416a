//! Builds a `libcuda.a` whose functions bind to the real driver at their first call.
//!
//! cust links `-lcuda`. Against the real library, a program could be neither built nor started
//! on a machine with no driver. Every function of the driver has a stub, so a program may make
//! driver calls of its own beside ours.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=stub");
    let (target, out) = (env::var("TARGET")?, PathBuf::from(env::var("OUT_DIR")?));
    // CUDA runs on no other Linux. Any other target links the driver in the usual way.
    let jumps = match target.split_once("-unknown-linux") {
        Some(("x86_64", _)) => include_str!("stub/x86_64.rs"),
        Some(("aarch64", _)) => include_str!("stub/aarch64.rs"),
        _ => return Ok(()),
    };
    let names = include_str!("stub/driver_functions.txt");
    let source = out.join("driver_stub.rs");
    let binder = include_str!("stub/lazy_binding.rs");
    fs::write(
        &source,
        format!("{binder}\n{jumps}\nstubs! {{ {names} }}\n"),
    )?;
    // An rlib is an archive of object files, which is all that the linker asks of a static library.
    let status = Command::new(env::var("RUSTC")?)
        .args(["--edition=2024", "--crate-type=rlib", "--target", &target])
        .args(["-Copt-level=2", "-Cpanic=abort", "-Ccodegen-units=1"])
        .args(["-Cembed-bitcode=no", "-o"])
        .args([out.join("libcuda.a"), source])
        .status()?;
    if !status.success() {
        return Err("the stand-in for the CUDA driver did not compile".into());
    }
    println!("cargo::rustc-link-search=native={}", out.display());
    Ok(())
}
