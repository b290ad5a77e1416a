//! Runs a grid: one cluster at a time, and in it one warp at a time, each as far as it can go.
//! Clusters, warps and lanes take their turns in an order drawn from the seed.

use crate::Fault;
use crate::block::LANES;
use crate::cluster::{MAX_BLOCKS, ThreadId};
use crate::fault::{Checked, Violation};
use crate::global::Memory;
use crate::machine::Gpu;
use crate::stacks::Loan;
use corosensei::{Coroutine, CoroutineResult, stack::DefaultStack};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::SliceRandom};
use rowfuse_device::{Grid, machine::with_machine, tma::Mapped};
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// What an H100 gives one block.
const MAX_SHARED_BYTES: u32 = 227 << 10;

pub fn launch(
    grid: &Grid,
    maps: &[Mapped],
    seed: u64,
    memory: &mut Memory,
    body: &dyn Fn(),
) -> Result<(), Fault> {
    if let Some(rule) = broken_rule(grid) {
        return Err(Fault::IllegalGrid { grid: *grid, rule });
    }
    let threads_per_block = grid.threads.count() as usize;
    let threads = threads_per_block * grid.cluster as usize;
    let mut loan = Loan::of(threads).map_err(Fault::NoStacks)?;

    // A machine may borrow nothing, so it owns the memory while it runs.
    let gpu = Gpu::new(*grid, maps.into(), std::mem::take(memory));
    let outcome = with_machine(&gpu, || {
        let mut scheduler = Scheduler {
            gpu: &gpu,
            body,
            threads_per_block,
            order: SmallRng::seed_from_u64(seed),
            idle_stacks: &mut loan.stacks,
            coroutines: (0..threads).map(|_| None).collect(),
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| scheduler.run_grid()));
        let outcome = outcome.unwrap_or_else(|panic| Err(scheduler.blame(describe_panic(&*panic))));
        // What came after a bad read may only follow from it. But a missed barrier is its cause.
        let is_explained =
            matches!(outcome, Err(Fault::Deadlock(_))) && gpu.cluster.borrow().has_missed_barrier();
        gpu.bad_read
            .take()
            .filter(|_| !is_explained)
            .map_or(outcome, Err)
    });
    *memory = gpu.memory.into_inner();
    outcome
}

fn broken_rule(grid: &Grid) -> Option<&'static str> {
    if let Some(rule) = grid.broken_rule() {
        Some(rule)
    } else if grid.blocks.count() > 1 << 26 {
        Some("a simulated grid has at most 2^26 blocks")
    } else if grid.cluster > MAX_BLOCKS as u32 {
        Some("a cluster has 1 to 8 blocks")
    } else if grid.shared_bytes > MAX_SHARED_BYTES {
        Some("a block has at most 227 KiB of shared memory")
    } else {
        None
    }
}

fn describe_panic(payload: &(dyn Any + Send)) -> Violation {
    let message = (payload.downcast_ref::<&str>().copied())
        .or_else(|| payload.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("no message");
    Violation {
        kind: Fault::Panic,
        deed: format!("panics: {message}"),
    }
}

struct Scheduler<'a> {
    gpu: &'a Gpu,
    body: &'a dyn Fn(),
    threads_per_block: usize,
    order: SmallRng,
    idle_stacks: &'a mut Vec<DefaultStack>,
    /// A thread has a coroutine from its first turn until it exits. So threads that never wait all
    /// run on one stack, which stays in the cache.
    coroutines: Vec<Option<Coroutine<(), Checked, Checked, DefaultStack>>>,
}

impl Scheduler<'_> {
    fn run_grid(&mut self) -> Result<(), Fault> {
        let grid = &self.gpu.grid;
        let mut clusters: Vec<u64> = (0..grid.blocks.count() / u64::from(grid.cluster)).collect();
        let mut warps: Vec<usize> =
            (0..grid.cluster as usize * self.threads_per_block.div_ceil(LANES)).collect();
        clusters.shuffle(&mut self.order);
        for index in clusters {
            self.gpu.cluster.borrow_mut().reset(grid, index);
            let ran = self.run_cluster(&mut warps);
            ran.map_err(|violation| self.blame(*violation))?;
            if let Some(deadlock) = self.gpu.cluster.borrow().deadlock() {
                return Err(deadlock);
            }
            if self.gpu.bad_read.borrow().is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Returns when no thread can run.
    fn run_cluster(&mut self, warps: &mut [usize]) -> Checked {
        let mut any_ran = true;
        while std::mem::take(&mut any_ran) {
            warps.shuffle(&mut self.order);
            for &warp in &*warps {
                while self.run_lanes(warp)? {
                    any_ran = true;
                }
            }
        }
        Ok(())
    }

    /// Gives a turn to each lane that can run, and says whether there was one.
    fn run_lanes(&mut self, warp: usize) -> Checked<bool> {
        let warps = self.threads_per_block.div_ceil(LANES);
        let (rank, first_in_block) = (warp / warps, warp % warps * LANES);
        let scramble = self.order.random_range(0..LANES);
        let mut any_ran = false;
        for lane in (0..LANES).map(|turn| turn ^ scramble) {
            let thread = first_in_block + lane;
            let id = ThreadId { rank, thread };
            if thread < self.threads_per_block && self.gpu.cluster.borrow().can_run(id) {
                self.gpu.running.set(id);
                self.resume(rank * self.threads_per_block + thread)?;
                any_ran = true;
            }
        }
        Ok(any_ran)
    }

    fn resume(&mut self, index: usize) -> Checked {
        let (gpu, body) = (self.gpu, self.body);
        let coroutine = self.coroutines[index].get_or_insert_with(|| {
            let stack = self.idle_stacks.pop().expect("a stack for every thread");
            // SAFETY: the scheduler drops its coroutines, and `gpu` and `body` outlive it.
            unsafe {
                Coroutine::with_stack_unchecked(stack, move |yielder, ()| {
                    gpu.run_thread(yielder, body)
                })
            }
        });
        match coroutine.resume(()) {
            CoroutineResult::Yield(outcome) => outcome,
            CoroutineResult::Return(outcome) => {
                let finished = self.coroutines[index].take();
                self.idle_stacks.extend(finished.map(Coroutine::into_stack));
                outcome
            }
        }
    }

    /// Pins a violation on the thread that ran last.
    fn blame(&self, violation: Violation) -> Fault {
        self.gpu.blame(violation)
    }
}
