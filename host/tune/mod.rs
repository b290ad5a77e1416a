//! Autotuning: time the legal [`Plan`]s of an operation, and remember the fastest.
//!
//! Nothing is tuned unless you ask. Put the plan in the operation's options before you size its
//! workspace, since plans differ in how much they need.
//!
//! ```no_run
//! use rowfuse::{Buffer, DType, Device, Norm, Stream, bf16, tune::Tuner};
//! use rowfuse::raw::{Matrix, NormForward, Operation};
//!
//! let stream = Stream::new(&Device::cuda(0)?)?;
//! let buffer = Buffer::<bf16>::zeros(&stream, 8192 * 4096)?;
//! let x = Matrix::new(buffer.as_raw().address, DType::Bf16, 8192, 4096);
//! let mut forward = NormForward::new(Norm::Rms, x, x, 1e-6);
//!
//! forward.options.plan = Some(Tuner::new().plan(&forward, &stream)?);
//! // SAFETY: `buffer` outlives the kernel, and nothing else uses it.
//! unsafe { forward.launch(&stream)? };
//! stream.synchronize()?;
//! # Ok::<(), rowfuse::Error>(())
//! ```

#[doc(hidden)]
pub mod cache;
mod operands;
mod scratch;
mod search;

pub use operands::Tunable;

use crate::{Device, Error, Plan, Result, Stream, backend::graph::is_capturing, ops};
use cache::{Cache, Key};
use operands::with_plan;
use std::{
    collections::HashMap,
    io::{self, Write},
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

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
        match self.cached(operation, stream.device())? {
            Some(plan) => Ok(plan),
            None if is_capturing(stream)? => with_plan(operation, None).plan(stream.device()),
            None => Ok(self.tune(operation, stream)?.best),
        }
    }

    /// The plan that an earlier search chose, if it is legal for `operation`. It uses no GPU time.
    pub fn cached(&self, operation: &impl Tunable, device: &Device) -> Result<Option<Plan>> {
        let key = key_of(operation, device)?;
        let remembered = lock(&self.known).get(&key).copied();
        let plan = remembered.or_else(|| self.cache.as_ref()?.get(&key));
        let plan = plan.filter(|&plan| with_plan(operation, Some(plan)).plan(device).is_ok());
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
        let key = key_of(operation, stream.device())?;
        if is_capturing(stream)? {
            let reason = "it is being captured, and tuning has to run kernels";
            return Err(Error::invalid("stream", reason));
        }
        let tuning = {
            let _alone = lock(&SEARCHING);
            stream.synchronize()?;
            search::run(&with_plan(operation, None), stream.device())?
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

fn key_of(operation: &impl Tunable, device: &Device) -> Result<Key> {
    let problem = ops::problem_key(&with_plan(operation, None))?;
    Ok(Key::new(device, problem))
}

/// A panic cannot leave any of this module's guarded values half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn warn(message: &str) {
    // Unlike `eprintln!`, this does not panic on a closed pipe.
    let _ = writeln!(io::stderr(), "rowfuse: warning: {message}");
}
