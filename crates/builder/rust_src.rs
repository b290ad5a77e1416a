//! Finds the source of `core`, which has to be compiled for the GPU.

use crate::{Result, cached, run, rustc, setting};
use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

const LIBRARY: &str = "lib/rustlib/src/rust/library";

/// The `library` folder of this compiler's `rust-src`: the one named by `ROWFUSE_RUST_SRC`, the
/// sysroot's, or conda-forge's, which is fetched into the user's cache.
pub fn find(fallback_cache: &Path) -> Result<PathBuf> {
    if let Some(folder) = setting("ROWFUSE_RUST_SRC") {
        if !Path::new(&folder).join("core/src/lib.rs").exists() {
            return Err(format!("ROWFUSE_RUST_SRC={folder} holds no core/src/lib.rs").into());
        }
        return Ok(folder.into());
    }
    let installed = Path::new(&run(rustc().args(["--print", "sysroot"]))?).join(LIBRARY);
    if installed.exists() {
        return Ok(installed);
    }

    let banner = run(rustc().arg("--version"))?;
    let version = banner.split(' ').nth(1).ok_or("rustc gave no version")?;
    let cache = user_cache().unwrap_or_else(|| fallback_cache.to_owned());
    let prefix = cached(cache.join(format!("rust-src-{version}")), |prefix| {
        fetch(version, prefix).map_err(|cause| advice(version, &cause.to_string()).into())
    })?;
    Ok(prefix.join(LIBRARY))
}

fn user_cache() -> Option<PathBuf> {
    let home = || env::var_os("HOME").map(|home| Path::new(&home).join(".cache"));
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let folder = base.or_else(home)?.join("rowfuse");
    std::fs::create_dir_all(&folder).ok().map(|()| folder)
}

fn fetch(version: &str, prefix: &Path) -> Result<()> {
    if env::var("CARGO_NET_OFFLINE").is_ok_and(|value| value == "true") {
        return Err("cargo is offline".into());
    }
    let installer = ["micromamba", "conda"]
        .into_iter()
        .find(|name| run(Command::new(name).arg("--version")).is_ok())
        .ok_or("neither micromamba nor conda is on the PATH")?;
    run(Command::new(installer)
        .args(["create", "--yes", "--quiet", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .arg(format!("rust-src={version}")))?;
    Ok(())
}

fn advice(version: &str, cause: &str) -> String {
    format!(
        "The GPU kernels need the source of Rust {version}, and it could not be fetched: {cause}\n\
         Install it with\n    rustup component add rust-src\n\
         or with\n    micromamba create -p DIR -c conda-forge rust-src={version}\n    \
         export ROWFUSE_RUST_SRC=DIR/{LIBRARY}"
    )
}
