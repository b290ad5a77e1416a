//! rowfuse beside candle's own operations, on a GPU if there is one.
//!
//! `cargo run --release --features cuda --example compare -- [check] [norms] [llama]`
//!
//! - `check` compares every operation's values and gradients with candle's, in f64 on the CPU.
//! - `norms` times each norm against candle's fused forward, and against its trainable form.
//! - `llama` trains a small Llama both ways, and reports the losses, a step's time and its memory.

mod agreement;
mod cases;
mod llama;
mod measure;
mod norms;

use candle_core::{DType, Device, Result, bail};
use llama::{Config, Operations, Trainer};
use std::{env, thread};

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    match device.is_cuda() {
        true => println!("On {}", measure::name(&device)?),
        false => println!("On the CPU, at small sizes: rowfuse's kernels do not run here"),
    }
    measure::keep_freed_memory(&device)?;
    let mut parts: Vec<String> = env::args().skip(1).collect();
    if parts.is_empty() {
        parts = ["check", "norms", "llama"].map(Into::into).into();
    }
    for part in parts {
        match part.as_str() {
            "check" => check(&device)?,
            "norms" => norms::time(&device)?,
            "llama" if device.is_cuda() => {
                train(&Config::SMALL, DType::F32, &device)?;
                train(&Config::SMALL, DType::BF16, &device)?;
            }
            "llama" => train(&Config::TINY, DType::F32, &device)?,
            _ => bail!("{part:?} is none of check, norms and llama"),
        }
    }
    Ok(())
}

/// Each width has a thread. On a GPU the last has a stream of its own too, for which cudarc tracks events.
fn check(device: &Device) -> Result<()> {
    let other = match device.is_cuda() {
        true => Device::new_cuda_with_stream(0)?,
        false => Device::Cpu,
    };
    let results: Vec<_> = thread::scope(|scope| {
        let threads = [(6, device), (1030, device), (128, &other)]
            .map(|(columns, device)| scope.spawn(move || check_width(columns, device)));
        let results = threads.map(|thread| thread.join().expect("a check panicked"));
        results.into_iter().flatten().collect()
    });
    let failures: Vec<_> = results.iter().filter_map(|it| it.as_ref().err()).collect();
    failures.iter().for_each(|error| println!("{error}"));
    if !failures.is_empty() {
        bail!(
            "{} of {} cases differ from candle",
            failures.len(),
            results.len()
        );
    }
    println!("All {} cases agree with candle", results.len());
    Ok(())
}

fn check_width(columns: usize, device: &Device) -> Vec<Result<usize>> {
    let mut results = Vec::new();
    for case in cases::all(columns) {
        for dtype in agreement::DTYPES {
            let check = |layout| agreement::check(&case, dtype, layout, device);
            results.extend(agreement::LAYOUTS.map(check));
        }
    }
    results
}

fn train(config: &Config, dtype: DType, device: &Device) -> Result<()> {
    const STEPS: usize = 20;
    println!("\nLlama in {dtype:?}, {STEPS} steps: {config:?}");
    let mut histories = Vec::new();
    for operations in [Operations::CANDLE, Operations::ROWFUSE] {
        let mut trainer = Trainer::new(config, operations, dtype, device)?;
        let (mut losses, mut seconds) = (Vec::new(), Vec::new());
        measure::take_peak_bytes(device)?;
        for _ in 0..STEPS {
            seconds.push(measure::seconds(device, || {
                trainer.step().map(|loss| losses.push(loss))
            })?);
        }
        let memory = match measure::take_peak_bytes(device)? {
            Some(bytes) => format!(", peak {} MiB", bytes >> 20),
            None => String::new(),
        };
        let (name, step) = (operations.name, 1e3 * measure::median(seconds));
        let shown: Vec<_> = [0, 4, 9, 14, STEPS - 1].map(|at| losses[at]).into();
        println!("{name:8} {step:.1} ms a step{memory}, losses {shown:.4?}");
        histories.push(losses);
    }
    // In bf16 candle rounds after every operation.
    let tolerance = if dtype == DType::F32 { 1e-3 } else { 0.1 };
    let gap = llama::check_same_losses(&histories[0], &histories[1], tolerance)?;
    println!("The losses differ by at most {gap:.1e}");
    Ok(())
}
