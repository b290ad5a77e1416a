//! The kernels' formulas in candle's own operations, for the tensors that no kernel takes. Like the
//! kernels, they work in f32 and round once.

use candle_core::{D::Minus1, DType, Module, Result, Tensor};
use candle_nn::Activation;
use rowfuse::{LossOptions, Norm, Reduction};

/// The dtype in which a tensor's arithmetic is done.
pub fn precise(tensor: &Tensor) -> DType {
    match tensor.dtype() {
        DType::F64 => DType::F64,
        _ => DType::F32,
    }
}

pub fn norm(
    norm: Norm,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f32,
) -> Result<Tensor> {
    let dtype = precise(x);
    let mut y = x.to_dtype(dtype)?;
    if norm == Norm::Layer {
        // candle sums term by term, which is inexact far from 0. A shift does not change the result.
        y = y.broadcast_sub(&y.detach().narrow(Minus1, 0, 1)?)?;
        y = y.broadcast_sub(&y.mean_keepdim(Minus1)?)?;
    }
    let deviation = (y.sqr()?.mean_keepdim(Minus1)? + f64::from(eps))?.sqrt()?;
    y = (y.broadcast_div(&deviation)?).broadcast_mul(&weight.to_dtype(dtype)?)?;
    if let Some(bias) = bias {
        y = y.broadcast_add(&bias.to_dtype(dtype)?)?;
    }
    y.to_dtype(x.dtype())
}

pub fn glu(gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
    let dtype = precise(gate);
    (activation.forward(&gate.to_dtype(dtype)?)? * up.to_dtype(dtype)?)?.to_dtype(gate.dtype())
}

/// The tables broadcast to half of x's last dimension.
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor, interleaved: bool) -> Result<Tensor> {
    let (dtype, (first, second, third, columns)) = (precise(x), x.dims4()?);
    let (cos, sin) = (cos.to_dtype(dtype)?, sin.to_dtype(dtype)?);
    let (pairs, axis) = match interleaved {
        true => ((first, second, third, columns / 2, 2), 4),
        false => ((first, second, third, 2, columns / 2), 3),
    };
    let pairs = x.to_dtype(dtype)?.reshape(pairs)?;
    let (a, b) = (pairs.get_on_dim(axis, 0)?, pairs.get_on_dim(axis, 1)?);
    let rotated = [
        (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?,
        (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?,
    ];
    let y = Tensor::stack(&rotated, axis)?.reshape(x.shape())?;
    y.to_dtype(x.dtype())
}

pub fn cross_entropy(logits: &Tensor, targets: &Tensor, options: &LossOptions) -> Result<Tensor> {
    let dtype = precise(logits);
    let targets = targets.to_dtype(DType::I64)?.unsqueeze(Minus1)?;
    // A comparison with a number would pass it through f64.
    let ignored = Tensor::full(options.ignore_index, targets.shape(), targets.device())?;
    let is_kept = targets.ne(&ignored)?;
    let classes = targets.clamp(0i64, logits.dim(Minus1)? as i64 - 1)?;
    let is_class = classes.eq(&targets)?;

    // An ignored row may hold anything, so it is replaced before any arithmetic.
    let z = logits.to_dtype(dtype)?;
    let mut z = (is_kept.broadcast_as(z.shape())?).where_cond(&z, &z.zeros_like()?)?;
    if let Some(cap) = options.softcap.map(f64::from) {
        z = ((z / cap)?.tanh()? * cap)?;
    }
    let largest = z.detach().max_keepdim(Minus1)?;
    let z = z.broadcast_sub(&largest)?;
    let lse = z.exp()?.sum_keepdim(Minus1)?.log()?;
    let mut losses = (&lse - z.gather(&classes.contiguous()?, Minus1)?)?;
    if let smoothing @ f64::MIN_POSITIVE.. = f64::from(options.label_smoothing) {
        let uniform = (&lse - z.mean_keepdim(Minus1)?)?;
        losses = ((losses * (1.0 - smoothing))? + uniform * smoothing)?;
    }
    if options.z_loss != 0.0 {
        losses = (losses + (lse + largest)?.sqr()? * f64::from(options.z_loss))?;
    }

    // Each row's factor: 0 if it is ignored, else 1 for a class, and 0 / 0 for any other target.
    let is_class = is_class.to_dtype(dtype)?;
    let factors = is_kept.where_cond(&is_class.div(&is_class)?, &is_class.zeros_like()?)?;
    let losses = (losses * factors)?;
    match options.reduction {
        Reduction::None => losses.squeeze(Minus1),
        Reduction::Sum => losses.sum_all(),
        _ => {
            let count = (is_class * is_kept.to_dtype(dtype)?)?.sum_all()?;
            let least = f64::from(u8::from(options.empty_mean_is_zero));
            losses.sum_all()? / count.maximum(least)?
        }
    }
}
