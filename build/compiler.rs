//! Rust to PTX with plain `rustc` calls: no linker, nested cargo or CUDA toolkit.

use crate::{Result, cached, run, rust_src, rustc};
use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
    thread,
};

pub const ARCHITECTURES: [&str; 2] = ["sm_80", "sm_90"];
const TARGET: &str = "nvptx64-nvidia-cuda";
const GPU_FLAGS: [&str; 4] = ["--target", TARGET, "--edition=2024", "-Copt-level=3"];
const KERNEL_FLAGS: [&str; 11] = [
    "--crate-name=gpu_kernels",
    "--crate-type=cdylib",
    "-Ccodegen-units=1",
    "-Ctarget-feature=+ptx81",
    // A call, or an array indexed in a loop that is not unrolled, moves values to local memory.
    "-Cllvm-args=-inline-threshold=1000000",
    "-Cllvm-args=-inline-cold-callsite-threshold=1000000",
    "-Cllvm-args=-unroll-threshold=20000",
    // Loops of unknown length stay as they are written.
    "-Cllvm-args=-unroll-runtime=false",
    "-Zmerge-functions=disabled",
    // A `match` could otherwise become a table in device memory, which no entry's module holds.
    "-Cjump-tables=n",
    // It copies code into both arms of a branch, barriers too. A warp that takes both then hangs.
    "-Zmir-enable-passes=-JumpThreading",
];

pub struct GpuCompiler {
    cache: PathBuf,
    sysroot: PathBuf,
}

impl GpuCompiler {
    /// Builds a sysroot of `core` and an empty `compiler_builtins`, once for each compiler.
    pub fn new(cache: &Path) -> Result<Self> {
        let key = digest((run(rustc().arg("-vV"))?, GPU_FLAGS));
        let sysroot = cached(cache.join(format!("sysroot-{key}")), |sysroot| {
            let libraries = sysroot.join("lib/rustlib").join(TARGET).join("lib");
            fs::create_dir_all(&libraries)?;
            let core = rust_src::find(cache)?.join("core/src/lib.rs");
            let builtins = sysroot.join("compiler_builtins.rs");
            let empty = "#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]";
            fs::write(&builtins, empty)?;
            for (name, source) in [("core", core), ("compiler_builtins", builtins)] {
                run(for_gpu(&mut rustc(), sysroot)
                    .args(["--crate-type=rlib", "--cap-lints=allow"])
                    .args(["--crate-name", name, "--out-dir"])
                    .args([&libraries, &source]))?;
            }
            Ok(())
        })?;
        let cache = cache.to_owned();
        Ok(Self { cache, sysroot })
    }

    /// Returns a folder that holds `<architecture>.ptx` for each architecture.
    pub fn compile(&self, kernels: &Path) -> Result<PathBuf> {
        let key = digest((
            self.sysroot.file_name(),
            ARCHITECTURES,
            KERNEL_FLAGS,
            sources(kernels)?,
        ));
        cached(self.cache.join(format!("ptx-{key}")), |folder| {
            fs::create_dir_all(folder)?;
            let compile = |architecture| {
                run(self
                    .for_kernels(&mut rustc(), kernels, architecture)
                    .args(["--emit=asm", "-o"])
                    .arg(folder.join(format!("{architecture}.ptx"))))
            };
            thread::scope(|scope| {
                let jobs = ARCHITECTURES.map(|name| scope.spawn(move || compile(name)));
                let mut results = jobs.into_iter().map(|job| job.join());
                results.try_for_each(|result| result.expect("the job does not panic").map(drop))
            })
        })
    }

    /// Runs clippy over the code as the GPU sees it, which `cargo clippy` cannot.
    pub fn lint(&self, kernels: &Path) -> Result<()> {
        for architecture in ARCHITECTURES {
            run(self
                .for_kernels(&mut Command::new("clippy-driver"), kernels, architecture)
                .args(["-Dwarnings", "-Dclippy::undocumented_unsafe_blocks"])
                .args(["--emit=metadata", "--out-dir"])
                .arg(self.cache.join("lint")))?;
        }
        Ok(())
    }

    fn for_kernels<'a>(
        &self,
        command: &'a mut Command,
        kernels: &Path,
        architecture: &str,
    ) -> &'a mut Command {
        for_gpu(command, &self.sysroot)
            .args(KERNEL_FLAGS)
            .arg(format!("-Ctarget-cpu={architecture}"))
            .arg(kernels.join("lib.rs"))
    }
}

fn for_gpu<'a>(command: &'a mut Command, sysroot: &Path) -> &'a mut Command {
    command
        // Kernel entries and PTX assembly are unstable features. Only the GPU compile sees this.
        .env("RUSTC_BOOTSTRAP", "1")
        .args(GPU_FLAGS)
        .arg("--sysroot")
        .arg(sysroot)
}

/// The text of every Rust file under `folder`, in a fixed order.
fn sources(folder: &Path) -> Result<Vec<String>> {
    let mut paths = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    paths.sort();
    let mut texts = Vec::new();
    for path in paths {
        if path.is_dir() && !path.ends_with("target") {
            texts.extend(sources(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            texts.push(fs::read_to_string(path)?);
        }
    }
    Ok(texts)
}

pub fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
