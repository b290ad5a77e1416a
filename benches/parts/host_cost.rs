//! The CPU time that one call takes, beside the bare driver launches of the same kernels.

use super::bare_launch::BareLaunches;
use anyhow::{Context, Result};
use criterion::Criterion;
use cudarc::driver::{CudaContext, result::ctx};
use rowfuse::{
    Buffer, Call, CrossEntropy, CrossEntropyBackward, Norm, NormBackward, NormForward, Stream,
    bf16, raw::Operation, timing::Timing,
};
use std::{
    hint::black_box,
    ptr,
    time::{Duration, Instant},
};

/// The forward takes one of these rows, as in decoding.
const BATCH: [usize; 2] = [512, 4096];
const WORKSPACE_BYTES: usize = 16 << 20;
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
    let context = &CudaContext::new(0)?;
    context.bind_to_thread()?;
    let [rows, columns] = BATCH;
    let x = Buffer::from_slice(stream, &vec![bf16::ONE; rows * columns])?;
    let mut y = Buffer::<bf16>::zeros(stream, x.len())?;
    let weight = Buffer::from_slice(stream, &vec![bf16::ONE; columns])?;
    let mut dweight = Buffer::<bf16>::zeros(stream, columns)?;
    let per_row = Buffer::from_slice(stream, &vec![1.0; rows])?;
    let targets = Buffer::<i64>::zeros(stream, rows)?;
    let mut loss = Buffer::zeros(stream, 1)?;
    let mut workspace = Buffer::zeros(stream, WORKSPACE_BYTES)?;
    let mut bench = Bench {
        criterion,
        context,
        stream,
    };

    bench.compare("rms_norm_forward", |then| {
        let shape = black_box([1, columns]);
        let call = NormForward::new(Norm::Rms, x.view(shape)?, y.view_mut(shape)?, 1e-6);
        then(&mut call.weight(&weight))
    })?;
    bench.compare("rms_norm_backward", |then| {
        let shape = black_box(BATCH);
        let (dy, dx) = (x.view(shape)?, y.view_mut(shape)?);
        let call = NormBackward::new(Norm::Rms, x.view(shape)?, dy, &per_row, dx);
        let call = call.weight(&weight).dweight(&mut dweight);
        then(&mut call.workspace(&mut workspace))
    })?;
    bench.compare("cross_entropy", |then| {
        let shape = black_box(BATCH);
        let call = CrossEntropy::new(x.view(shape)?, &targets, &mut loss);
        let call = call.gradient(y.view_mut(shape)?);
        then(&mut call.workspace(&mut workspace))
    })?;
    bench.compare("cross_entropy_backward", |then| {
        let shape = black_box(BATCH);
        let gradient = y.view_mut(shape)?;
        let call = CrossEntropyBackward::new(x.view(shape)?, &targets, &per_row, gradient);
        then(&mut call.workspace(&mut workspace))
    })
}

/// What is done with a call once it is built.
type Then<'a, Op> = &'a mut dyn FnMut(&mut Call<Op>) -> Result<()>;

struct Bench<'a> {
    criterion: &'a mut Criterion,
    context: &'a CudaContext,
    stream: &'a Stream,
}

impl Bench<'_> {
    /// `build` makes a call on buffers that it borrows.
    fn compare<Op: Operation + Copy>(
        &mut self,
        name: &str,
        mut build: impl FnMut(Then<Op>) -> Result<()>,
    ) -> Result<()> {
        let (context, stream) = (self.context, self.stream);
        let mut operation = None;
        build(&mut |call| {
            operation = Some(*call.as_raw()?);
            Ok(call.launch(stream)?)
        })?;
        let operation = operation.context("no call was built")?;
        // SAFETY: the context is current, and the buffers outlive `build`.
        let bare = unsafe { BareLaunches::of(&operation, stream)? };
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
            &mut || build(&mut |call| Ok(call.launch(stream)?)),
            &mut { raw_call },
        ];
        let [driver, raw, safe, raw_again] = calls;
        let mut ways = [
            way("driver", true, driver),
            way("raw", true, raw),
            way("safe", true, safe),
            way("raw_entering_the_context", false, raw_again),
        ];

        let mut group = self.criterion.benchmark_group(format!("host/{name}"));
        for way in &mut ways {
            group.bench_function(way.name, |bencher| {
                bencher.iter_custom(|calls| {
                    way.time(context, stream, calls).expect("the launch runs")
                });
            });
        }
        group.finish();
        let kernels = bare.count();
        println!(
            "host time for {name} (launches: {kernels}), the median of {ROUNDS} bursts of {BURST}:"
        );
        print_differences(&mut ways, context, stream)
    }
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

/// Criterion times one way after another. Here they take turns, and each reading is set against the
/// driver's of the same round, so drift cancels.
fn print_differences(ways: &mut [Way], context: &CudaContext, stream: &Stream) -> Result<()> {
    let mut readings = vec![Vec::new(); ways.len()];
    for _ in 0..ROUNDS {
        for (way, readings) in ways.iter_mut().zip(&mut readings) {
            readings.push(way.time(context, stream, BURST)?.as_secs_f64() / BURST as f64);
        }
    }
    let median = |readings| Timing::of_readings(readings).seconds * 1e6;
    for (way, own) in ways.iter().zip(&readings) {
        let differences = own.iter().zip(&readings[0]).map(|(own, bare)| own - bare);
        let (time, above) = (median(own.clone()), median(differences.collect()));
        println!(
            "  {:26}{time:6.3} us  {above:+.3} us above the driver",
            way.name
        );
    }
    Ok(())
}
