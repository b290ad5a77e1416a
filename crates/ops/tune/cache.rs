//! The file that keeps tuned plans between runs. `docs/tuning.md` gives its format.
//!
//! A writer holds a lock while it reads, merges and renames, so no entry is lost. A reader needs
//! none, since the file is only ever replaced whole.

use super::{lock, warn};
use crate::Plan;
use rowfuse_runtime::Device;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::{
    collections::HashSet,
    env,
    fmt::Display,
    fs::{self, TryLockError},
    io::{self, ErrorKind, Read, Write},
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

pub const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: u64 = 64 << 20;
/// A writer holds the lock for milliseconds, so one that keeps it this long is stopped or stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const SILENT_WAIT: Duration = Duration::from_secs(3);

/// All that the best plan depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    pub device: String,
    pub multiprocessors: u32,
    pub architecture: String,
    pub kernel_build: String,
    pub problem: String,
}

impl Key {
    pub fn new(device: &Device, kernel_build: &str, problem: String) -> Self {
        let info = device.info();
        Self {
            device: info.name.clone(),
            multiprocessors: info.multiprocessors,
            architecture: info.architecture.to_string(),
            kernel_build: kernel_build.into(),
            problem,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub key: Key,
    /// Left unparsed, since another build of the kernels may have other fields in its plans.
    pub plan: Value,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    format: u64,
    entries: Vec<Entry>,
}

/// Why a cache is ignored.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error("it has format {0}, and this version of rowfuse knows only {FORMAT_VERSION}")]
    Newer(u64),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The entries in the bytes of a cache file.
pub fn parse(bytes: &[u8]) -> Result<Vec<Entry>, Unusable> {
    #[derive(Deserialize)]
    struct Version {
        format: u64,
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let version: Version = from_json(bytes)?;
    match version.format {
        0 => Err(Unusable::Damaged("there is no format 0".into())),
        FORMAT_VERSION => {
            let contents: Contents = from_json(bytes)?;
            Ok(contents.entries)
        }
        newer => Err(Unusable::Newer(newer)),
    }
}

/// An error names the field.
fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Unusable> {
    let mut reader = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|why| why.to_string());
    let whole = value.and_then(|value| reader.end().map(|()| value).map_err(|why| why.to_string()));
    whole.map_err(Unusable::Damaged)
}

pub(super) fn default_path() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    if let Some(path) = variable("ROWFUSE_TUNE_CACHE") {
        return Some(path.into());
    }
    let folder = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let folder = folder.or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(folder.join("rowfuse/plans.json"))
}

/// A cache file. Each thing that goes wrong with it gets one warning.
#[derive(Debug)]
pub struct Cache {
    path: PathBuf,
    warnings: Mutex<HashSet<String>>,
    /// Whether the last wait for the lock was in vain. The next write then tries it only once.
    is_stuck: AtomicBool,
}

impl Cache {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            warnings: Mutex::default(),
            is_stuck: AtomicBool::new(false),
        }
    }

    pub fn get(&self, key: &Key) -> Option<Plan> {
        let entries = read(&self.path).inspect_err(|why| self.warn_once("ignoring", why));
        let entry = entries.ok()?.into_iter().find(|entry| entry.key == *key)?;
        let plan = serde_path_to_error::deserialize(entry.plan);
        plan.inspect_err(|why| self.warn_once("ignoring a plan in", why))
            .ok()
    }

    pub fn put(&self, key: &Key, plan: Plan) {
        if let Err(why) = self.merge(key, plan) {
            self.warn_once("not writing", &why);
        }
    }

    fn merge(&self, key: &Key, plan: Plan) -> Result<(), Unusable> {
        // Through a link, so that the link stays and all who share the file share its lock.
        let path = fs::canonicalize(&self.path).or_else(|_| std::path::absolute(&self.path))?;
        require_regular(&path)?;
        let folder = path.parent().unwrap_or(&path);
        fs::create_dir_all(folder)?;
        let guard = self.take_lock(&path.with_added_extension("lock"))?;

        let mut entries = match read(&path) {
            Err(why @ Unusable::Damaged(_)) => {
                let kept = set_aside(&path)?;
                let why = format!("{why}, and is kept as {}", kept.display());
                self.warn_once("replacing", &why);
                Vec::new()
            }
            entries => entries?,
        };
        entries.retain(|entry| entry.key != *key);
        entries.push(Entry {
            key: key.clone(),
            plan: serde_json::to_value(plan).map_err(io::Error::from)?,
        });
        let format = FORMAT_VERSION;
        let text = serde_json::to_vec_pretty(&Contents { format, entries });

        let mut next = tempfile::NamedTempFile::new_in(folder)?;
        next.write_all(&text.map_err(io::Error::from)?)?;
        // A temporary file is private. A new cache gets the usual permissions, as the lock did.
        let model = fs::metadata(&path).or_else(|_| guard.metadata())?;
        next.as_file().set_permissions(model.permissions())?;
        next.as_file().sync_all()?;
        next.persist(&path).map_err(io::Error::from)?;
        Ok(())
    }

    /// The standard library's wait for a lock has no timeout, so this one polls.
    fn take_lock(&self, path: &Path) -> io::Result<fs::File> {
        let fault = |why: &dyn Display| io::Error::other(format!("{}: {why}", path.display()));
        // Opening a pipe would wait for ever too.
        require_regular(path).map_err(|why| fault(&why))?;
        let file = fs::File::options().append(true).create(true).open(path)?;
        let start = Instant::now();
        while let Err(error) = file.try_lock() {
            if let TryLockError::Error(error) = error {
                return Err(error);
            }
            let held = fault(&"another process holds this lock");
            if start.elapsed() >= LONGEST_WAIT || self.is_stuck.load(Ordering::Relaxed) {
                self.is_stuck.store(true, Ordering::Relaxed);
                return Err(held);
            }
            if start.elapsed() >= SILENT_WAIT {
                self.warn_once(&format!("waiting up to {LONGEST_WAIT:?} for"), &held);
            }
            thread::sleep(Duration::from_millis(5));
        }
        self.is_stuck.store(false, Ordering::Relaxed);
        Ok(file)
    }

    fn warn_once(&self, action: &str, why: &dyn Display) {
        let message = format!("{action} the tuning cache {}: {why}", self.path.display());
        if lock(&self.warnings).insert(message.clone()) {
            warn(&message);
        }
    }
}

fn read(path: &Path) -> Result<Vec<Entry>, Unusable> {
    require_regular(path)?;
    let mut bytes = Vec::new();
    match fs::File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        file => file?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?,
    };
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it is larger than 64 MB").into());
    }
    parse(&bytes)
}

/// A folder, a pipe or a device must be neither read nor replaced.
fn require_regular(path: &Path) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => Err(io::Error::other("it is not a regular file")),
        _ => Ok(()),
    }
}

/// Moves a damaged file to a name that is free. The caller holds the lock.
fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let mut kept = path.with_added_extension("damaged");
    let mut number = 1;
    while kept.exists() {
        number += 1;
        kept = path.with_added_extension(format!("damaged-{number}"));
    }
    fs::rename(path, &kept).map(|()| kept)
}
