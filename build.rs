//! Compiles `gpu-kernels` to PTX, and builds the stand-in for the CUDA driver's import library.
//! `docs/build.md` explains both.

#[path = "build/compiler.rs"]
mod compiler;
#[path = "build/driver_stub.rs"]
mod driver_stub;
#[path = "build/modules.rs"]
mod modules;
#[path = "build/rust_src.rs"]
mod rust_src;

use std::{env, path::PathBuf};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() {
    if let Err(error) = build() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn build() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let kernels = PathBuf::from(env::var("DEP_ROWFUSE_KERNELS_SOURCE")?);
    println!("cargo::rerun-if-changed={}", kernels.display());
    println!("cargo::rerun-if-changed=build");

    driver_stub::build(&out)?;
    let cache = setting("ROWFUSE_BUILD_CACHE").map_or_else(|| out.clone(), PathBuf::from);
    let compiler = compiler::GpuCompiler::new(&cache)?;
    if setting("ROWFUSE_GPU_CLIPPY").is_some() {
        compiler.lint(&kernels)?;
    }
    modules::embed(&compiler.compile(&kernels)?, &out)
}

/// An environment variable that steers the build.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn rustc() -> std::process::Command {
    std::process::Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()))
}

/// Runs a command to its end and returns what it printed.
fn run(command: &mut std::process::Command) -> Result<String> {
    let output = command
        .output()
        .map_err(|error| format!("cannot run {command:?}: {error}"))?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{message}\nthis command failed: {command:?}").into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// Makes the folder `path` with `fill`, unless it is there. It appears whole or not at all, so
/// builds that share a cache never see each other's unfinished work.
fn cached(path: PathBuf, fill: impl FnOnce(&std::path::Path) -> Result<()>) -> Result<PathBuf> {
    if !path.exists() {
        let draft = path.with_added_extension(format!("draft-{}", std::process::id()));
        std::fs::create_dir_all(draft.parent().ok_or("the cache has no parent folder")?)?;
        let outcome = fill(&draft).and_then(|()| Ok(std::fs::rename(&draft, &path)?));
        if outcome.is_err() {
            // Best effort: the error that matters is the one in `outcome`.
            let _ = std::fs::remove_dir_all(&draft);
        }
        if !path.exists() {
            outcome?;
        }
    }
    Ok(path)
}
