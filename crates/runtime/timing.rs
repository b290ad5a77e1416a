//! Timing on the GPU, with cold caches or sustained.

#![allow(missing_docs)]

use crate::{
    Buffer, Device, Error, Result, Stream,
    graph::{Graph, device_time},
};
use std::time::{Duration, Instant};

/// The traffic of one replay in the benchmark.
pub const ROTATION_BYTES: usize = 2_000_000_000;
/// The alignment of a [`Pool`]'s sets, which is that of an allocation.
pub const ALIGNMENT: usize = 256;

const MAX_SETS: usize = 256;
/// Several times the L2 cache of any GPU.
const FLUSH_BYTES: usize = 256 << 20;
/// The host queues a graph of this many calls in less time than one flush takes.
const CALLS_HIDDEN_BY_A_FLUSH: usize = 128;
const MIN_WARMUP_REPLAYS: usize = 2;
const MIN_TIMED_REPLAYS: usize = 5;
const MIN_SUSTAINED_CALLS: usize = 5;

/// How long to spend on one figure. A few runs are made however short these are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Effort {
    pub warmup: Duration,
    pub measure: Duration,
}

/// The time of one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub seconds: f64,
    /// The interquartile range as a share of the median. A single reading has none.
    pub spread: Option<f64>,
}

impl Timing {
    /// The median and the spread of at least one reading.
    pub fn of_readings(mut seconds: Vec<f64>) -> Self {
        seconds.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let place = share * (seconds.len() - 1) as f64;
            let [low, high] = [place.floor(), place.ceil()].map(|index| seconds[index as usize]);
            low + (high - low) * place.fract()
        };
        let median = quantile(0.5);
        Self {
            seconds: median,
            spread: (seconds.len() > 1).then(|| (quantile(0.75) - quantile(0.25)) / median),
        }
    }
}

/// How many sets of buffers it takes for calls of `call_bytes` each to move `budget` bytes.
pub fn rotation(call_bytes: usize, budget: usize) -> usize {
    budget.div_ceil(call_bytes.max(1)).clamp(2, MAX_SETS)
}

/// Places the buffers of one set after each other.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    bytes: usize,
}

impl Footprint {
    /// Makes room for a buffer, and returns its offset in the set.
    pub fn reserve(&mut self, bytes: usize) -> u64 {
        let offset = self.bytes;
        let padded = bytes.checked_next_multiple_of(ALIGNMENT);
        self.bytes = offset.saturating_add(padded.unwrap_or(usize::MAX));
        offset as u64
    }

    /// The size of a set.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Sets of buffers with one footprint, in a single allocation because allocating is slow.
/// The memory starts uninitialised.
#[derive(Debug)]
pub struct Pool {
    memory: Buffer<u8>,
    footprint: Footprint,
    sets: usize,
}

impl Pool {
    pub fn new(device: &Device, footprint: Footprint, sets: usize) -> Result<Self> {
        let bytes = footprint.bytes.checked_mul(sets);
        let bytes = bytes.ok_or(Error::OutOfMemory { bytes: usize::MAX })?;
        Ok(Self {
            memory: Buffer::uninitialized(device, bytes)?,
            footprint,
            sets,
        })
    }

    pub fn sets(&self) -> usize {
        self.sets
    }

    /// The address to which the footprint's offsets are added.
    pub fn base(&self, set: usize) -> u64 {
        assert!(set < self.sets, "set {set} of {}", self.sets);
        self.memory.as_raw().address + (set * self.footprint.bytes) as u64
    }

    /// The bytes from `address` on, after the stream's earlier work. They must lie in the pool.
    pub fn read(&self, stream: &Stream, address: u64, bytes: usize) -> Result<Vec<u8>> {
        let start = address.wrapping_sub(self.memory.as_raw().address) as usize;
        self.memory.read(stream, start..start.saturating_add(bytes))
    }

    /// Overwrites the bytes from `address` on, after the stream's earlier work. They must lie in the pool.
    pub fn write(&mut self, stream: &Stream, address: u64, bytes: &[u8]) -> Result<()> {
        let start = address.wrapping_sub(self.memory.as_raw().address) as usize;
        self.memory.write(stream, start, bytes)
    }

    /// Whether the bytes from `address` on lie in the pool.
    pub fn contains(&self, address: u64, bytes: usize) -> bool {
        let start = address.wrapping_sub(self.memory.as_raw().address) as usize;
        start.saturating_add(bytes) <= self.memory.len()
    }

    /// Queues a fill of every byte of every set.
    pub fn fill(&mut self, stream: &Stream, byte: u8) -> Result<()> {
        self.memory.fill_bytes(stream, byte)
    }
}

/// Times calls whose inputs are not in L2.
#[derive(Debug)]
pub struct ColdTimer {
    flush: Buffer<u8>,
}

impl ColdTimer {
    /// Allocates the 256 MiB that flush the cache.
    pub fn new(device: &Device) -> Result<Self> {
        let flush = Buffer::uninitialized(device, FLUSH_BYTES)?;
        Ok(Self { flush })
    }

    /// Captures `call(0)` to `call(sets - 1)` in one graph, and times its replays. Each call queues
    /// its work on `stream`, and uses a set of buffers of its own.
    ///
    /// # Safety
    /// The memory that the calls touch stays live until this returns.
    pub unsafe fn time(
        &mut self,
        stream: &Stream,
        effort: Effort,
        sets: usize,
        call: impl FnMut(usize) -> Result<()>,
    ) -> Result<Timing> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.time_in_place(stream, effort, sets, || Ok(()), call) }
    }

    /// As [`time`](Self::time), for calls that overwrite their inputs. Before each replay, and
    /// outside the timing, `restore` queues what brings those back.
    ///
    /// # Safety
    /// The memory that the calls touch stays live until this returns.
    pub unsafe fn time_in_place(
        &mut self,
        stream: &Stream,
        effort: Effort,
        sets: usize,
        mut restore: impl FnMut() -> Result<()>,
        mut call: impl FnMut(usize) -> Result<()>,
    ) -> Result<Timing> {
        // A first call loads the kernels, and shows a bad argument before a capture has begun.
        call(0)?;
        let graph = Graph::capture(stream, || (0..sets).try_for_each(call))?;
        let mut replay = || {
            restore()?;
            // The GPU is still filling while the host queues the graph, so the events see no gap.
            for _ in 0..sets.div_ceil(CALLS_HIDDEN_BY_A_FLUSH) {
                self.flush.fill_bytes(stream, 0)?;
            }
            // SAFETY: the caller keeps the memory live, and `device_time` waits for the replay.
            let time = device_time(stream, || unsafe { graph.replay(stream) })?;
            Ok(time.as_secs_f64() / sets as f64)
        };
        repeat(effort.warmup, MIN_WARMUP_REPLAYS, &mut replay)?;
        repeat(effort.measure, MIN_TIMED_REPLAYS, &mut replay).map(Timing::of_readings)
    }
}

/// Takes readings for `duration`, and `at_least` so many.
fn repeat(
    duration: Duration,
    at_least: usize,
    mut read: impl FnMut() -> Result<f64>,
) -> Result<Vec<f64>> {
    let start = Instant::now();
    let mut readings = Vec::new();
    while readings.len() < at_least || start.elapsed() < duration {
        readings.push(read()?);
    }
    Ok(readings)
}

/// The mean of as many back-to-back calls as fill the time that `effort` gives.
pub fn sustained(
    stream: &Stream,
    effort: Effort,
    mut call: impl FnMut() -> Result<()>,
) -> Result<Timing> {
    let estimate = sustained_calls(stream, 1, MIN_SUSTAINED_CALLS, &mut call)?.seconds;
    let calls_in = |duration: Duration| (duration.as_secs_f64() / estimate.max(1e-6)) as usize;
    let timed = calls_in(effort.measure).max(MIN_SUSTAINED_CALLS);
    sustained_calls(stream, calls_in(effort.warmup), timed, call)
}

/// The mean of `timed` back-to-back calls, which follow `warmup` others without a pause.
pub fn sustained_calls(
    stream: &Stream,
    warmup: usize,
    timed: usize,
    mut call: impl FnMut() -> Result<()>,
) -> Result<Timing> {
    (0..warmup).try_for_each(|_| call())?;
    let time = device_time(stream, || (0..timed).try_for_each(|_| call()))?;
    Ok(Timing {
        seconds: time.as_secs_f64() / timed as f64,
        spread: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_the_median_nor_the_spread() {
        let timing = Timing::of_readings(vec![900.0, 2.0, 4.0, 1.0, 5.0]);
        assert_eq!((timing.seconds, timing.spread), (4.0, Some(0.75)));
        assert_eq!(Timing::of_readings(vec![1.0, 2.0]).seconds, 1.5);
        assert_eq!(Timing::of_readings(vec![3.0]).spread, None);
    }

    #[test]
    fn the_rotation_covers_its_budget_within_limits() {
        let sets = [0, 1 << 14, 134_225_920, usize::MAX].map(|b| rotation(b, ROTATION_BYTES));
        assert_eq!(sets, [256, 256, 15, 2]);
    }

    #[test]
    fn buffers_are_aligned_and_a_huge_footprint_does_not_wrap() {
        let mut footprint = Footprint::default();
        assert_eq!(
            [1, 256, 0, 257].map(|b| footprint.reserve(b)),
            [0, 256, 512, 512]
        );
        assert_eq!(footprint.bytes(), 1024);
        footprint.reserve(usize::MAX - 7);
        assert_eq!(footprint.bytes(), usize::MAX);
    }

    #[test]
    fn no_time_still_gives_the_least_number_of_readings() {
        assert_eq!(repeat(Duration::ZERO, 3, || Ok(1.0)), Ok(vec![1.0; 3]));
    }
}
