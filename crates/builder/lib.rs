#![doc = include_str!("README.md")]
#![warn(missing_docs)]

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
    // The crate is compiled for the GPU by a cargo of its own, which runs the build script again.
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|name| name == "nvptx64") {
        return;
    }
    println!("cargo::rerun-if-changed=build.rs");
    if let Err(error) = try_build() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn try_build() -> Result<()> {
    let wanted = architectures()?;
    if wanted.is_empty() {
        return Ok(());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let cache = cache_folder(&out);
    fs::create_dir_all(&cache)?;
    // Builds that share a cache take turns, and the later ones find the work done.
    let lock = fs::File::create(cache.join("lock"))?;
    lock.lock()?;

    let package = &cargo::Package::new(&cache, &out)?;
    if setting("ROWFUSE_GPU_CLIPPY").is_some() {
        wanted.iter().try_for_each(|name| package.lint(name))?;
    }
    let key = package.digest()?;
    let folder = |name: &str| cache.join(format!("ptx-{key}-{name}"));
    let compile = |name| cached(folder(name), |draft| write(draft, &package.compile(name)?));
    thread::scope(|scope| {
        let jobs: Vec<_> = (wanted.iter().map(|name| scope.spawn(|| compile(name)))).collect();
        let mut results = jobs.into_iter().map(|job| job.join());
        results.try_for_each(|result| result.expect("the job does not panic").map(drop))
    })?;

    let mut built = Vec::new();
    for name in ARCHITECTURES {
        let is_wanted = wanted.contains(&name);
        let mut modules = read(&folder(if is_wanted { name } else { wanted[0] }))?;
        if !is_wanted {
            modules.values_mut().for_each(String::clear);
        }
        built.push(digest(&modules));
        write(&out.join(name), &modules)?;
        for (entry, text) in modules {
            let packed = out.join(name).join(entry + ".packed");
            fs::write(packed, rowfuse_packing::pack(&text))?;
        }
    }
    println!("cargo::rustc-cfg=rowfuse_ptx");
    println!("cargo::rustc-env=ROWFUSE_KERNEL_BUILD={}", digest(built));
    Ok(())
}

fn architectures() -> Result<Vec<&'static str>> {
    match setting("ROWFUSE_PTX").as_deref() {
        None | Some("all") => Ok(ARCHITECTURES.into()),
        Some("none") => Ok(Vec::new()),
        Some(name) => match ARCHITECTURES.into_iter().find(|known| *known == name) {
            Some(known) => Ok(vec![known]),
            None => {
                let known = ARCHITECTURES.join(", ");
                Err(format!("ROWFUSE_PTX is {name:?}, but must be all, none, {known}").into())
            }
        },
    }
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
