#![doc = include_str!("README.md")]
#![warn(missing_docs)]

mod archive;
mod cargo;
mod link;
mod rust_src;
mod sysroot;

use std::{
    collections::BTreeMap,
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
    thread,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// As `rowfuse_device::TARGETS`.
const ARCHITECTURES: [&str; 2] = ["sm_80", "sm_90"];

/// Compiles the kernels of the crate whose build script calls this, and leaves their PTX where the
/// crate's `kernel!` and `entries!` embed it. On a failure it prints why, and ends the script.
///
/// ```no_run
/// // All of build.rs's `main`:
/// rowfuse_builder::build();
/// ```
pub fn build() {
    script(|out| {
        let built = compile(&cargo::Source::own()?, || ARCHITECTURES.into(), out)?;
        // The crate has no one place for an archive, so each entry embeds its own.
        for modules in in_order(&built).chunk_by(|one, other| one[0] == other[0]) {
            let path = out.join(format!("{}.archive", modules[0][0]));
            fs::write(path, archive::pack(modules, compression())?)?;
        }
        if !built.is_empty() {
            println!("cargo::rustc-cfg=rowfuse_ptx");
        }
        Ok(())
    });
}

/// Compiles the kernels of a dependency that has no build script, for the calling crate to embed
/// with `rowfuse_device::embed_ptx!`. The dependency turns on a feature of its own named
/// `ptx-in-host`. It lies in the folder `name`, or once published, has the caller's version.
/// Only a release build has every architecture: any other has those of this machine's GPUs.
/// With no GPU it has sm_90, or under `ROWFUSE_PTX=local` none, unless the caller has a feature
/// `portable` turned on.
///
/// ```no_run
/// // All of build.rs's `main`:
/// rowfuse_builder::build_dependency("gpu-kernels");
/// ```
pub fn build_dependency(name: &str) {
    script(|out| {
        let built = compile(&cargo::Source::dependency(name)?, for_profile, out)?;
        let packed = archive::pack(&in_order(&built), compression())?;
        Ok(fs::write(out.join(format!("{name}.archive")), packed)?)
    });
}

fn script(work: impl FnOnce(&Path) -> Result<()>) {
    // The crate is compiled for the GPU by a cargo of its own, which runs the build script again.
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|name| name == "nvptx64") {
        return;
    }
    println!("cargo::rerun-if-changed=build.rs");
    let out = env::var_os("OUT_DIR").expect("cargo runs this as a build script");
    if let Err(error) = work(out.as_ref()) {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

/// The modules of each architecture that is wanted. They are also left in `out`, to be read.
fn compile(source: &cargo::Source, usual: fn() -> Vec<&'static str>, out: &Path) -> Result<Built> {
    let wanted = architectures(usual)?;
    if wanted.is_empty() {
        println!("cargo::rustc-env=ROWFUSE_KERNEL_BUILD=none");
        return Ok(Built::new());
    }
    let cache = cache_folder(out);
    fs::create_dir_all(&cache)?;
    // Builds that share a cache take turns, and the later ones find the work done.
    let lock = fs::File::create(cache.join("lock"))?;
    lock.lock()?;

    let package = &cargo::Package::new(source, &cache, out)?;
    if setting("ROWFUSE_GPU_CLIPPY").is_some() {
        wanted.iter().try_for_each(|name| package.lint(name))?;
    }
    let key = package.digest()?;
    let folder = |name: &str| cache.join(format!("ptx-{key}-{name}"));
    let compile = |name| cached(folder(name), |draft| write(draft, &package.compile(name)?));
    let built = thread::scope(|scope| {
        let job = |&name| scope.spawn(move || Ok((name, read(&compile(name)?)?)));
        let jobs: Vec<_> = wanted.iter().map(job).collect();
        let results = jobs.into_iter().map(|job| job.join());
        results
            .map(|result| result.expect("the job does not panic"))
            .collect::<Result<Built>>()
    })?;
    for name in ARCHITECTURES {
        write(&out.join(name), built.get(name).unwrap_or(&Modules::new()))?;
    }
    println!("cargo::rustc-env=ROWFUSE_KERNEL_BUILD={}", digest(&built));
    Ok(built)
}

/// Entry, architecture and text, with the modules that are most alike side by side.
fn in_order(built: &Built) -> Vec<[&str; 3]> {
    let mut all = Vec::new();
    for (architecture, modules) in built {
        all.extend(
            modules
                .iter()
                .map(|(entry, text)| [entry, *architecture, text]),
        );
    }
    all.sort();
    all
}

/// zstd's level. A build script is not optimised, so only what is handed out gets a slow one.
fn compression() -> i32 {
    if is_release() { 9 } else { 1 }
}

fn architectures(usual: fn() -> Vec<&'static str>) -> Result<Vec<&'static str>> {
    match setting("ROWFUSE_PTX").as_deref() {
        None | Some("local") => Ok(usual()),
        Some("all") => Ok(ARCHITECTURES.into()),
        Some("none") => Ok(Vec::new()),
        Some(name) => match ARCHITECTURES.into_iter().find(|known| *known == name) {
            Some(known) => Ok(vec![known]),
            None => {
                let known = ARCHITECTURES.join(", ");
                Err(
                    format!("ROWFUSE_PTX is {name:?}, but must be all, local, none, {known}")
                        .into(),
                )
            }
        },
    }
}

/// A release build has every architecture. Each takes minutes, so any other has only those at hand.
fn for_profile() -> Vec<&'static str> {
    if is_release() {
        return ARCHITECTURES.into();
    }
    let stays_here = setting("ROWFUSE_PTX").is_some_and(|value| value == "local")
        && env::var_os("CARGO_FEATURE_PORTABLE").is_none();
    // A container may have a GPU and no `nvidia-smi`. The second file is WSL's.
    let has_driver = ["/dev/nvidiactl", "/dev/dxg"].map(|file| Path::new(file).exists());
    let query = ["--query-gpu=compute_cap", "--format=csv,noheader"];
    let capabilities = run(Command::new("nvidia-smi").args(query)).unwrap_or_default();
    for_gpus(&capabilities, !stays_here || has_driver.contains(&true))
}

/// There is a line such as `8.6` for each GPU.
fn for_gpus(capabilities: &str, may_meet_others: bool) -> Vec<&'static str> {
    let is_old = |line: &str| line.starts_with("8.");
    match [true, false].map(|old| capabilities.lines().any(|line| is_old(line) == old)) {
        [true, true] => ARCHITECTURES.into(),
        [true, false] => vec!["sm_80"],
        [false, false] if !may_meet_others => Vec::new(),
        [false, _] => vec!["sm_90"],
    }
}

fn is_release() -> bool {
    env::var("PROFILE").is_ok_and(|name| name == "release")
}

/// In cargo's target folder, so that every profile and set of features shares it.
fn cache_folder(out: &Path) -> PathBuf {
    let mut folders = out.ancestors();
    let target = folders.find(|folder| folder.join("CACHEDIR.TAG").exists());
    let usual = target.unwrap_or(out).join("rowfuse");
    setting("ROWFUSE_BUILD_CACHE").map_or(usual, PathBuf::from)
}

/// The text of each module, by the name of its entry.
type Modules = BTreeMap<String, String>;
/// By architecture.
type Built = BTreeMap<&'static str, Modules>;

fn write(folder: &Path, modules: &Modules) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    for (entry, text) in modules {
        fs::write(folder.join(format!("{entry}.ptx")), text)?;
    }
    Ok(())
}

fn read(folder: &Path) -> Result<Modules> {
    let module = |path: PathBuf| {
        let entry = path.file_stem().unwrap_or_default().to_string_lossy();
        Ok((entry.into_owned(), fs::read_to_string(&path)?))
    };
    files(folder)?.into_iter().map(module).collect()
}

/// What a folder holds, in a fixed order.
fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// An environment variable that steers the build.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn rustc() -> Command {
    Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()))
}

/// Runs a command to its end and returns what it printed.
fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = (command.output()).map_err(|error| format!("cannot run {program}: {error}"))?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{message}\n{program} failed, in the build for the GPU").into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// Makes the folder `path` with `fill`, unless it is there. It appears whole or not at all.
fn cached(path: PathBuf, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    if !path.exists() {
        let draft = path.with_added_extension(format!("draft-{}", std::process::id()));
        let outcome = fill(&draft).and_then(|()| Ok(fs::rename(&draft, &path)?));
        if outcome.is_err() {
            // Best effort: the error that matters is the one in `outcome`.
            let _ = fs::remove_dir_all(&draft);
        }
        if !path.exists() {
            outcome?;
        }
    }
    Ok(path)
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::for_gpus;

    #[test]
    fn a_debug_build_is_for_the_gpus_at_hand() {
        for may_meet_others in [true, false] {
            let built = |capabilities| for_gpus(capabilities, may_meet_others);
            assert_eq!(built("8.9\n8.0"), ["sm_80"]);
            assert_eq!(built("12.0\n9.0"), ["sm_90"]);
            assert_eq!(built("9.0\n8.6"), ["sm_80", "sm_90"]);
        }
    }

    #[test]
    fn only_a_build_that_can_meet_no_gpu_has_no_ptx() {
        assert_eq!(for_gpus("", true), ["sm_90"]);
        assert_eq!(for_gpus("", false), [""; 0]);
    }
}
