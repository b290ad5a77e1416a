//! Autotuning: time the legal [`Plan`]s of an operation, and remember the fastest.
//!
//! Nothing is tuned unless you ask. Put the plan in the operation's options before you size its
//! workspace, since plans differ in how much they need.

#[doc(hidden)]
pub mod cache;
mod scratch;
mod search;

use crate::{AnyOperation, Operation, Plan};
use cache::{Cache, Key};
use rowfuse_runtime::{Device, Error, Result, Stream, graph::is_capturing};
use std::{
    collections::HashMap,
    io::{self, Write},
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

/// An [`Operation`] that a [`Tuner`] can time. All of them are.
pub trait Tunable: Operation + AnyOperation + Copy {}

impl<T: AnyOperation + Copy> Tunable for T {}

/// Finds the fastest plans, and keeps them in memory and in a cache file. Threads may share it.
///
/// A cache that cannot be read or written costs a warning on standard error, never the result.
#[derive(Debug)]
pub struct Tuner {
    cache: Option<Cache>,
    known: Mutex<HashMap<Key, Plan>>,
}

/// What a search found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tuning {
    /// The plan to use. It is the default one unless another was faster by more than the noise.
    pub best: Plan,
    /// The plan that the operation has without tuning.
    pub default: Plan,
    /// Every plan that was timed: the finalists and then the others, each from fast to slow.
    pub trials: Vec<Trial>,
}

/// The time of one plan.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trial {
    /// The plan.
    pub plan: Plan,
    /// The device's time for one call. On the simulator it is the CPU's, and says nothing of a GPU.
    pub time: Duration,
    /// Whether the time is from the careful second round, not the quick first one.
    pub finalist: bool,
}

/// Two searches at once would time each other.
static SEARCHING: Mutex<()> = Mutex::new(());

impl Tuner {
    /// A tuner whose cache is the file that `ROWFUSE_TUNE_CACHE` names, or else
    /// `rowfuse/plans.json` under `XDG_CACHE_HOME` or `~/.cache`.
    pub fn new() -> Self {
        cache::default_path().map_or_else(Self::without_cache, Self::with_cache)
    }

    /// A tuner whose cache is the file at `path`, which need not exist yet.
    pub fn with_cache(path: impl Into<PathBuf>) -> Self {
        Self {
            cache: Some(Cache::new(path.into())),
            ..Self::without_cache()
        }
    }

    /// A tuner that touches no file.
    pub fn without_cache() -> Self {
        Self {
            cache: None,
            known: Mutex::default(),
        }
    }

    /// The best plan for `operation`: the one that is known, or else the winner of [`tune`].
    /// While `stream` is being captured nothing is timed, and the default plan stands in.
    ///
    /// [`tune`]: Self::tune
    pub fn plan(&self, operation: &impl Tunable, stream: &Stream) -> Result<Plan> {
        self.plan_any(operation, stream)
    }

    #[doc(hidden)]
    pub fn plan_any(&self, operation: &dyn AnyOperation, stream: &Stream) -> Result<Plan> {
        match self.cached_any(operation, stream.device())? {
            Some(plan) => Ok(plan),
            None if is_capturing(stream)? => operation.with_plan(None).plan(stream.device()),
            None => Ok(self.tune_any(operation, stream)?.best),
        }
    }

    /// The plan that an earlier search chose, if it is legal for `operation`. It uses no GPU time.
    pub fn cached(&self, operation: &impl Tunable, device: &Device) -> Result<Option<Plan>> {
        self.cached_any(operation, device)
    }

    #[doc(hidden)]
    pub fn cached_any(
        &self,
        operation: &dyn AnyOperation,
        device: &Device,
    ) -> Result<Option<Plan>> {
        let key = key_of(operation, device)?;
        let remembered = lock(&self.known).get(&key).copied();
        let plan = remembered.or_else(|| self.cache.as_ref()?.get(&key));
        let plan = plan.filter(|&plan| operation.with_plan(Some(plan)).plan(device).is_ok());
        if let (Some(plan), None) = (plan, remembered) {
            lock(&self.known).entry(key).or_insert(plan);
        }
        Ok(plan)
    }

    /// Times the legal plans, whatever is known, and stores the winner.
    ///
    /// It waits for `stream`, then works on scratch memory with the operands' layout. The operands
    /// themselves are neither read nor written. It is an error if `stream` is being captured, and
    /// since it allocates, it would spoil a capture of another stream in the global mode.
    pub fn tune(&self, operation: &impl Tunable, stream: &Stream) -> Result<Tuning> {
        self.tune_any(operation, stream)
    }

    #[doc(hidden)]
    pub fn tune_any(&self, operation: &dyn AnyOperation, stream: &Stream) -> Result<Tuning> {
        let key = key_of(operation, stream.device())?;
        if is_capturing(stream)? {
            let reason = "it is being captured, and tuning has to run kernels";
            return Err(Error::invalid("stream", reason));
        }
        let tuning = {
            let _alone = lock(&SEARCHING);
            stream.synchronize()?;
            search::run(&*operation.with_plan(None), stream.device())?
        };
        if let Some(cache) = &self.cache {
            cache.put(&key, tuning.best);
        }
        lock(&self.known).insert(key, tuning.best);
        Ok(tuning)
    }
}

impl Default for Tuner {
    fn default() -> Self {
        Self::new()
    }
}

fn key_of(operation: &dyn AnyOperation, device: &Device) -> Result<Key> {
    let (kernel_build, problem) = operation.tuning_key()?;
    Ok(Key::new(device, kernel_build, problem))
}

/// A panic cannot leave any of this module's guarded values half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn warn(message: &str) {
    // Unlike `eprintln!`, this does not panic on a closed pipe.
    let _ = writeln!(io::stderr(), "rowfuse: warning: {message}");
}
