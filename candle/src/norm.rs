//! RMSNorm and LayerNorm.

use crate::{
    call::{Call, Output, array_of},
    checks, device,
    node::{self, Gradients},
    unfused,
};
use candle_core::{DType, Result, Tensor};
use rowfuse::{
    Device, Norm,
    raw::{NormBackward, NormForward},
};

/// `x / sqrt(mean(x^2) + eps) * weight` over the last dimension. The weight has x's dtype or f32.
pub fn rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    normalise(Norm::Rms, x, weight, None, eps)
}

/// `(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension. The weight and the
/// bias have x's dtype or f32.
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
    normalise(Norm::Layer, x, weight, Some(bias), eps)
}

pub fn normalise(
    norm: Norm,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f32,
) -> Result<Tensor> {
    let (dims, dtypes) = ([checks::row_length("x", x)?], [x.dtype(), DType::F32]);
    checks::operand("weight", weight, x, &dims, &dtypes)?;
    if let Some(bias) = bias {
        checks::operand("bias", bias, x, &dims, &dtypes)?;
    }
    checks::not_negative("eps", eps)?;
    let inputs = (x, Some(weight), bias);
    if x.elem_count() == 0 {
        return node::record_constant("norm", inputs, &x.zeros_like()?);
    }
    let Some(kernels) = device::for_kernels(x)? else {
        return unfused::norm(norm, x, weight, bias, eps);
    };

    let trains = x.track_op() || weight.track_op() || bias.is_some_and(Tensor::track_op);
    let mut call = Call::new(&kernels, x);
    let mut y = call.output(x.shape(), x.dtype())?;
    let mut forward = NormForward::new(norm, call.matrix(x)?, y.matrix(), eps);
    let mut mean = call.statistic(forward.x, trains && norm == Norm::Layer)?;
    let mut rstd = call.statistic(forward.x, trains)?;
    (forward.weight, forward.bias) = (Some(call.array(weight)?), call.optional_array(bias)?);
    (forward.mean, forward.rstd) = (array_of(&mean), array_of(&rstd));
    // SAFETY: the operands are this call's.
    unsafe { call.launch(&forward, [Some(&mut y), mean.as_mut(), rstd.as_mut()])? };

    let Some(rstd) = rstd else {
        return Ok(y.into_tensor());
    };
    let saved = Saved {
        kernels,
        norm,
        x: x.clone(),
        weight: weight.clone(),
        bias: bias.cloned(),
        mean: mean.map(Output::into_tensor),
        rstd: rstd.into_tensor(),
    };
    node::record("norm", inputs, y.into(), move |dy| saved.backward(dy))
}

struct Saved {
    kernels: Device,
    norm: Norm,
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    mean: Option<Tensor>,
    rstd: Tensor,
}

impl Saved {
    fn backward(&self, dy: &Tensor) -> Result<Gradients> {
        let mut call = Call::new(&self.kernels, &self.x);
        let mut dx = call.output(self.x.shape(), self.x.dtype())?;
        let mut dweight = call.gradient(Some(&self.weight))?;
        let mut dbias = call.gradient(self.bias.as_ref())?;
        let (x, dy) = (call.matrix(&self.x)?, call.matrix(dy)?);
        let mut backward =
            NormBackward::new(self.norm, x, dy, call.array(&self.rstd)?, dx.matrix());
        backward.mean = call.optional_array(self.mean.as_ref())?;
        backward.weight = Some(call.array(&self.weight)?);
        (backward.dweight, backward.dbias) = (array_of(&dweight), array_of(&dbias));
        backward.workspace = call.workspace(&backward)?;
        // SAFETY: the operands are this call's.
        unsafe { call.launch(&backward, [Some(&mut dx), dweight.as_mut(), dbias.as_mut()])? };

        let dx = self.x.track_op().then_some(dx);
        Ok([dx, dweight, dbias].map(|output| output.map(Output::into_tensor)))
    }
}
