//! The GPU's time for back-to-back launches, on operands several times the size of L2.

use criterion::{Criterion, SamplingMode, Throughput};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rowfuse::{
    Buffer, Call, CrossEntropy, E4M3, Norm, NormBackward, NormForward, Result, Stream, bf16,
    raw::Operation, timing::sustained_calls,
};
use std::time::Duration;

const SHAPE: [usize; 2] = [16384, 4096];
const LOGITS: [usize; 2] = [512, 128256];
const EPS: f32 = 1e-6;
const WORKSPACE_BYTES: usize = 64 << 20;

pub fn run(criterion: &mut Criterion, stream: &Stream) -> Result<()> {
    let [rows, columns] = SHAPE;
    let elements = rows * columns;
    let (x, dy) = (random(stream, elements, 1)?, random(stream, elements, 2)?);
    let weight = random(stream, columns, 3)?;
    let scale = Buffer::from_slice(stream, &[1.0])?;
    let mut y = Buffer::<bf16>::zeros(stream, elements)?;
    let mut fp8 = Buffer::<E4M3>::zeros(stream, elements)?;
    let mut dweight = Buffer::<bf16>::zeros(stream, columns)?;
    let mut mean = Buffer::zeros(stream, rows)?;
    let mut rstd = Buffer::zeros(stream, rows)?;
    let mut workspace = Buffer::zeros(stream, WORKSPACE_BYTES)?;
    let mut bench = Bench { criterion, stream };

    for (name, norm) in [("rms_norm", Norm::Rms), ("layer_norm", Norm::Layer)] {
        let forward = NormForward::new(norm, x.view(SHAPE)?, y.view_mut(SHAPE)?, EPS);
        let mut forward = forward.weight(&weight).rstd(&mut rstd);
        if norm == Norm::Layer {
            forward = forward.mean(&mut mean);
        }
        bench.time(&format!("{name}_forward"), 4 * elements, forward)?;

        let dx = y.view_mut(SHAPE)?;
        let backward = NormBackward::new(norm, x.view(SHAPE)?, dy.view(SHAPE)?, &rstd, dx);
        let mut backward = backward
            .weight(&weight)
            .dweight(&mut dweight)
            .workspace(&mut workspace);
        if norm == Norm::Layer {
            backward = backward.mean(&mean);
        }
        bench.time(&format!("{name}_backward"), 6 * elements, backward)?;
    }

    let forward = NormForward::new(Norm::Rms, x.view(SHAPE)?, fp8.view_mut(SHAPE)?, EPS);
    bench.time(
        "rms_norm_fp8",
        3 * elements,
        forward.weight(&weight).scale(&scale),
    )?;

    let [rows, classes] = LOGITS;
    let mut generator = SmallRng::seed_from_u64(4);
    let targets: Vec<_> = (0..rows)
        .map(|_| generator.random_range(0..classes as i64))
        .collect();
    let targets = Buffer::from_slice(stream, &targets)?;
    let mut loss = Buffer::zeros(stream, 1)?;
    let call = CrossEntropy::new(x.view(LOGITS)?, &targets, &mut loss);
    let call = call.gradient(y.view_mut(LOGITS)?).workspace(&mut workspace);
    bench.time("cross_entropy", 4 * rows * classes, call)
}

struct Bench<'a> {
    criterion: &'a mut Criterion,
    stream: &'a Stream,
}

impl Bench<'_> {
    /// `bytes` counts the matrices that a call reads and writes.
    fn time(&mut self, name: &str, bytes: usize, mut call: Call<impl Operation>) -> Result<()> {
        let stream = self.stream;
        // Even if a filter skips it, since a backward needs its forward's statistics.
        call.launch(stream)?;
        let mut group = self.criterion.benchmark_group("gpu");
        group.sampling_mode(SamplingMode::Flat);
        group.throughput(Throughput::BytesDecimal(bytes as u64));
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|calls| {
                let timing = sustained_calls(stream, 1, calls as usize, || call.launch(stream));
                Duration::from_secs_f64(timing.expect("the launch runs").seconds * calls as f64)
            });
        });
        group.finish();
        Ok(())
    }
}

/// Uniform in -1 to 1. Constant data would draw less power, and flatter the kernels.
fn random(stream: &Stream, len: usize, seed: u64) -> Result<Buffer<bf16>> {
    let mut generator = SmallRng::seed_from_u64(seed);
    let values = (0..len).map(|_| bf16::from_f32(generator.random_range(-1.0..1.0)));
    Buffer::from_slice(stream, &values.collect::<Vec<_>>())
}
