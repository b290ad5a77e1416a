//! Compiles a package and its dependencies for the GPU, with a cargo of its own.
//!
//! That cargo works on an empty package which depends on the real one. So it writes nothing beside
//! the source, and resolves nothing else of the source's workspace.

use crate::{
    Modules, Result, digest, files, link, run,
    sysroot::{self, COMMON_FLAGS, TARGET},
};
use cargo_metadata::{Message, camino::Utf8PathBuf};
use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

const FLAGS: [&str; 12] = [
    // What the macros of `rowfuse_device` expand to, and inline PTX.
    "-Zcrate-attr=feature(abi_ptx,asm_experimental_arch)",
    "-Aunused_features",
    "-Ctarget-feature=+ptx81",
    // A call, or an array indexed in a loop that is not unrolled, moves values to local memory.
    "-Cllvm-args=-inline-threshold=1000000",
    "-Cllvm-args=-inline-cold-callsite-threshold=1000000",
    "-Cllvm-args=-unroll-threshold=20000",
    // Loops of unknown length stay as they are written.
    "-Cllvm-args=-unroll-runtime=false",
    "-Zmerge-functions=disabled",
    // An incremental build would turn it off.
    "-Zinline-mir=yes",
    // A `match` could otherwise become a table, whose load takes longer than its branches.
    "-Cjump-tables=n",
    // These copy code into both arms of a branch, barriers too. A warp that takes both then hangs.
    "-Zmir-enable-passes=-JumpThreading",
    "-Cllvm-args=-opt-disable=callsite-splitting",
];

/// Each module is a unit of its own, so an edit recompiles only the entries that it reaches.
const PROFILE: &str = r#"
[profile.gpu]
inherits = "release"
incremental = true
codegen-units = 4096
lto = "off"
"#;

/// The folders of a package that its library does not read.
const NOT_SOURCE: [&str; 4] = ["target", "tests", "examples", "benches"];

/// Where a package of kernels comes from.
pub struct Source {
    name: String,
    /// The lines that make it a dependency in a manifest.
    origin: String,
}

impl Source {
    /// The package whose build script is running.
    pub fn own() -> Result<Self> {
        let (name, folder) = (env::var("CARGO_PKG_NAME")?, env::var("CARGO_MANIFEST_DIR")?);
        let features = env::var("CARGO_CFG_FEATURE").unwrap_or_default();
        let features: Vec<_> = features.split_terminator(',').collect();
        let origin =
            format!("path = {folder:?}\ndefault-features = false\nfeatures = {features:?}");
        Ok(Self { name, origin })
    }

    /// One that it depends on. `cargo package` leaves out the folders of other packages.
    pub fn dependency(name: &str) -> Result<Self> {
        let folder = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join(name);
        let origin = match folder.join("Cargo.toml").exists() {
            true => format!("path = {folder:?}"),
            false => format!("version = \"={}\"", env::var("CARGO_PKG_VERSION")?),
        };
        let name = name.into();
        Ok(Self { name, origin })
    }
}

/// A package of kernels, ready to compile.
pub struct Package {
    wrapper: PathBuf,
    sysroot: PathBuf,
    cache: PathBuf,
    out: PathBuf,
}

impl Package {
    pub fn new(Source { name, origin }: &Source, cache: &Path, out: &Path) -> Result<Self> {
        let source = env::var("CARGO_MANIFEST_DIR")?;
        let wrapper = cache.join(format!("{name}-{}", digest(&source)));
        fs::create_dir_all(&wrapper)?;
        let manifest = format!(
            "[workspace]\n[package]\nname = \"for-the-gpu\"\nedition = \"2024\"\n\
             [lib]\npath = \"lib.rs\"\n[dependencies.{name}]\n{origin}\n{PROFILE}"
        );
        fs::write(wrapper.join("Cargo.toml"), manifest)?;
        fs::write(wrapper.join("lib.rs"), "#![no_std]")?;

        // Both sides of a kernel should have the same versions of its dependencies.
        let folders = out.ancestors().chain(Path::new(&source).ancestors());
        let mut locks = folders.map(|folder| folder.join("Cargo.lock"));
        if let Some(lock) = locks.find(|lock| lock.exists()) {
            fs::write(wrapper.join("Cargo.lock"), fs::read(lock)?)?;
        }
        Ok(Self {
            wrapper,
            sysroot: sysroot::build(cache)?,
            cache: cache.into(),
            out: out.into(),
        })
    }

    /// A digest of all that the PTX depends on, wherever the source lies. It also has cargo watch
    /// those files.
    pub fn digest(&self) -> Result<String> {
        let tree =
            run(self
                .cargo("tree")
                .args(["--edges=normal", "--prefix=none", "--format={f} {p}"]))?;
        let mut packages = Vec::new();
        // A line is like `default,std name v1.0.0 (/its/folder)`, and the first is the wrapper's.
        for line in tree.lines().skip(1).filter(|line| !line.ends_with("(*)")) {
            packages.push(match line.split_once(" (/") {
                Some((name, rest)) => {
                    let folder = Path::new("/").join(rest.strip_suffix(')').unwrap_or(rest));
                    digest((name, sources(&folder, &NOT_SOURCE)?))
                }
                None => line.into(),
            });
        }
        let builder = (FLAGS, PROFILE, include_str!("link.rs"));
        Ok(digest((self.sysroot.file_name(), builder, packages)))
    }

    pub fn compile(&self, architecture: &str) -> Result<Modules> {
        let mut cargo = self.compiler("build", architecture, &["--emit=asm"]);
        let messages = run(cargo.arg("--message-format=json-render-diagnostics"))?;
        let is_library = |path: &&Utf8PathBuf| {
            path.extension() == Some("rlib") && path.iter().any(|part| part == TARGET)
        };
        let mut units = Vec::new();
        for message in Message::parse_stream(messages.as_bytes()) {
            if let Message::CompilerArtifact(artifact) = message? {
                for library in artifact.filenames.iter().filter(is_library) {
                    units.extend(assembly_of(library.as_ref())?);
                }
            }
        }
        link::modules(&units)
    }

    /// Runs clippy over the code as the GPU sees it, which `cargo clippy` cannot.
    pub fn lint(&self, architecture: &str) -> Result<()> {
        let mut cargo = self.compiler("check", architecture, &["-Dclippy::all", "-Dunused"]);
        run(cargo.env("RUSTC_WRAPPER", "clippy-driver")).map(drop)
    }

    fn compiler(&self, command: &str, architecture: &str, more_flags: &[&str]) -> Command {
        let own = [
            format!("-Ctarget-cpu={architecture}"),
            format!("--sysroot={}", self.sysroot.display()),
        ];
        let own = own.each_ref().map(String::as_str);
        let flags = [more_flags, &COMMON_FLAGS, &FLAGS, &own].concat();
        let folder = self.cache.join(format!("{command}-{architecture}"));
        let mut cargo = self.cargo(command);
        cargo
            .arg("--profile=gpu")
            // Kernel entries and PTX assembly are unstable features. Only this cargo sees this.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("CARGO_INCREMENTAL", "1")
            .env("CARGO_TARGET_DIR", &folder)
            .env("CARGO_BUILD_BUILD_DIR", &folder);
        cargo
    }

    fn cargo(&self, command: &str) -> Command {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        for (name, _) in env::vars_os() {
            let is_ours = |start| name.to_string_lossy().starts_with(start);
            if ["CARGO_CFG_", "CARGO_FEATURE_"].into_iter().any(is_ours) {
                cargo.env_remove(name);
            }
        }
        cargo
            .args([command, "--target", TARGET, "--manifest-path"])
            .arg(self.wrapper.join("Cargo.toml"))
            // From there it finds the configuration that the outer cargo has, such as a mirror.
            .current_dir(&self.out)
            .env("CARGO_ENCODED_RUSTFLAGS", "")
            .env("RUSTC_WRAPPER", "")
            .env("RUSTC_WORKSPACE_WRAPPER", "");
        cargo
    }
}

/// The name and a digest of every file under `folder`.
fn sources(folder: &Path, skipped: &[&str]) -> Result<Vec<(String, String)>> {
    let mut found = Vec::new();
    for path in files(folder)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_foreign = path.join("Cargo.toml").exists() || path.join("CACHEDIR.TAG").exists();
        if name.starts_with('.') || skipped.contains(&&*name) || is_foreign {
            continue;
        }
        let contents = if path.is_dir() {
            digest(sources(&path, &[])?)
        } else {
            println!("cargo::rerun-if-changed={}", path.display());
            digest(fs::read(&path)?)
        };
        found.push((name.into_owned(), contents));
    }
    Ok(found)
}

/// The PTX that rustc has left beside a library: a file for each object that it holds. Files of
/// earlier builds have other names, and are removed.
fn assembly_of(library: &Path) -> Result<Vec<String>> {
    let name = library.file_stem().unwrap_or_default().to_string_lossy();
    let prefix = format!("{}.", name.strip_prefix("lib").unwrap_or(&name));
    let archive = fs::read(library)?;
    let mut units = Vec::new();
    for path in files(library.parent().unwrap_or(library))? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if !name.starts_with(&prefix) || !name.ends_with(".rcgu.s") {
            continue;
        }
        let object = format!("{}.o", name.trim_end_matches(".s"));
        match (archive.windows(object.len())).any(|bytes| bytes == object.as_bytes()) {
            true => units.push(fs::read_to_string(&path)?),
            false => fs::remove_file(&path)?,
        }
    }
    // A lone unit's file has no number.
    let lone = library.with_file_name(prefix + "s");
    if units.is_empty() && lone.exists() {
        units.push(fs::read_to_string(lone)?);
    }
    Ok(units)
}
