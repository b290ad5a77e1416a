//! The norms' times. They are of whole calls, with candle's allocations and its autograd.

use crate::measure;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::ops as candle;
use rowfuse_candle::ops as ours;

const EPS: f32 = 1e-5;

/// A function of x, a weight and a bias.
type Norm = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

pub fn time(device: &Device) -> Result<()> {
    let (rows, columns) = if device.is_cuda() {
        (8192, 4096)
    } else {
        (16, 64)
    };
    let variable = |shape: &[usize]| {
        Var::from_tensor(&Tensor::randn(0f32, 1.0, shape, device)?.to_dtype(DType::BF16)?)
    };
    let x = variable(&[rows, columns])?;
    let (weight, bias) = (variable(&[columns])?, variable(&[columns])?);
    let constants = (x.detach(), weight.detach(), bias.detach());
    let forward = |norm: Norm| {
        microseconds(device, 50, || {
            norm(&constants.0, &constants.1, &constants.2)
        })
    };
    let training = |norm: Norm| microseconds(device, 5, || norm(&x, &weight, &bias)?.backward());

    // Ours, candle's fused one, and candle's trainable one.
    let norms: [(&str, [Norm; 3]); 2] = [
        (
            "RMSNorm",
            [
                |x, weight, _| ours::rms_norm(x, weight, EPS),
                |x, weight, _| candle::rms_norm(x, weight, EPS),
                |x, weight, _| candle::rms_norm_slow(x, weight, EPS),
            ],
        ),
        (
            "LayerNorm",
            [
                |x, weight, bias| ours::layer_norm(x, weight, bias, EPS),
                |x, weight, bias| candle::layer_norm(x, weight, bias, EPS),
                |x, weight, bias| candle::layer_norm_slow(x, weight, bias, EPS),
            ],
        ),
    ];
    println!("\nNorms of {rows} x {columns} in bf16, in microseconds");
    println!("{:32}{:>10}{:>10}{:>8}", "", "rowfuse", "candle", "ratio");
    for (name, [ours, fused, trainable]) in norms {
        for (pass, ours, theirs) in [
            ("forward", forward(ours)?, forward(fused)?),
            (
                "forward and backward",
                training(ours)?,
                training(trainable)?,
            ),
        ] {
            let ratio = theirs / ours;
            println!("{name:10}{pass:22}{ours:10.1}{theirs:10.1}{ratio:8.2}");
        }
    }
    Ok(())
}

/// The median time of a call, over batches that follow one for warming up.
fn microseconds<T>(device: &Device, calls: u32, call: impl Fn() -> Result<T>) -> Result<f64> {
    let batch = || measure::seconds(device, || (0..calls).try_for_each(|_| call().map(drop)));
    batch()?;
    let times = (0..5).map(|_| batch()).collect::<Result<_>>()?;
    Ok(1e6 * measure::median(times) / f64::from(calls))
}
