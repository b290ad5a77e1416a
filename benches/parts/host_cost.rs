//! The CPU time that one call takes, beside the bare driver launch of the same kernel.

use super::bare_launch::BareLaunch;
use anyhow::Result;
use criterion::Criterion;
use cudarc::driver::{CudaContext, result::ctx};
use rowfuse::{Buffer, Norm, NormForward, Stream, bf16, raw::Operation, timing::Timing};
use std::{
    hint::black_box,
    ptr,
    time::{Duration, Instant},
};

const SHAPE: [usize; 2] = [1, 4096];
/// Far fewer launches than the driver queues, so that no call ever waits for the GPU.
const BURST: u64 = 64;
const ROUNDS: usize = 500;

/// One way to make the call.
struct Way<'a> {
    name: &'static str,
    /// Frameworks keep their context current. Otherwise the library enters and leaves it each time.
    context_is_current: bool,
    call: &'a mut dyn FnMut() -> Result<()>,
}

pub fn run(criterion: &mut Criterion, stream: &Stream) -> Result<()> {
    let context = CudaContext::new(0)?;
    context.bind_to_thread()?;
    let x = Buffer::from_slice(stream, &[bf16::ONE; SHAPE[0] * SHAPE[1]])?;
    let mut y = Buffer::<bf16>::zeros(stream, x.len())?;
    let weight = Buffer::from_slice(stream, &[bf16::ONE; SHAPE[1]])?;

    let mut safe_call = || -> Result<_> {
        let shape = black_box(SHAPE);
        let call = NormForward::new(Norm::Rms, x.view(shape)?, y.view_mut(shape)?, 1e-6);
        let mut call = call.weight(&weight);
        call.launch(stream)?;
        Ok(*call.as_raw()?)
    };
    let operation = safe_call()?;
    // SAFETY: the context is current, and the buffers live to the end of this function.
    let bare = unsafe { BareLaunch::of(&operation, stream)? };
    // SAFETY: only this stream uses those buffers.
    let raw_call = || Ok(unsafe { black_box(&operation).launch(stream) }?);

    let way = |name, context_is_current, call| Way {
        name,
        context_is_current,
        call,
    };
    let calls: [&mut dyn FnMut() -> Result<()>; 4] = [
        &mut || bare.launch(),
        &mut { raw_call },
        &mut || safe_call().map(drop),
        &mut { raw_call },
    ];
    let [driver, raw, safe, raw_again] = calls;
    let mut ways = [
        way("driver", true, driver),
        way("raw", true, raw),
        way("safe", true, safe),
        way("raw_entering_the_context", false, raw_again),
    ];

    let mut group = criterion.benchmark_group("host");
    for way in &mut ways {
        group.bench_function(way.name, |bencher| {
            bencher
                .iter_custom(|calls| way.time(&context, stream, calls).expect("the launch runs"));
        });
    }
    group.finish();
    print_differences(&mut ways, &context, stream)
}

impl Way<'_> {
    /// The time inside `calls` calls. The waits between the bursts do not count.
    fn time(&mut self, context: &CudaContext, stream: &Stream, calls: u64) -> Result<Duration> {
        if !self.context_is_current {
            // SAFETY: null is no context, and the library needs none.
            unsafe { ctx::set_current(ptr::null_mut())? };
        }
        let mut total = Duration::ZERO;
        for done in (0..calls).step_by(BURST as usize) {
            let start = Instant::now();
            (0..BURST.min(calls - done)).try_for_each(|_| (self.call)())?;
            total += start.elapsed();
            stream.synchronize()?;
        }
        context.bind_to_thread()?;
        Ok(total)
    }
}

/// Criterion times one way after another. Here they take turns, so drift cancels in the difference.
fn print_differences(ways: &mut [Way], context: &CudaContext, stream: &Stream) -> Result<()> {
    let mut readings = vec![Vec::new(); ways.len()];
    for _ in 0..ROUNDS {
        for (way, readings) in ways.iter_mut().zip(&mut readings) {
            readings.push(way.time(context, stream, BURST)?.as_secs_f64() / BURST as f64);
        }
    }
    let medians = readings.into_iter().map(Timing::of_readings);
    let microseconds: Vec<_> = medians.map(|median| median.seconds * 1e6).collect();
    println!("host time for one call, the median of {ROUNDS} bursts of {BURST}:");
    for (way, time) in ways.iter().zip(&microseconds) {
        let above = time - microseconds[0];
        println!(
            "  {:26}{time:6.3} us  {above:+.3} us above the driver",
            way.name
        );
    }
    Ok(())
}
