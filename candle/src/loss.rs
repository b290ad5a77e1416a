//! Cross-entropy.

use crate::{
    call::{Call, array_of},
    checks, device,
    node::{self, Gradients},
    unfused,
};
use candle_core::{DType, Result, Shape, Tensor, bail};
use rowfuse::{
    Device,
    raw::{CrossEntropy, CrossEntropyBackward},
};

pub use crate::products::linear_cross_entropy;
pub use rowfuse::{LossOptions, Reduction};

/// [`candle_nn::loss::cross_entropy`]: the mean over all rows, in the logits' dtype.
///
/// The classes are the last dimension, and the targets (u32, i32 or i64) have the shape of the others.
/// As in candle, a row whose target is the largest value of its type adds nothing, but counts.
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let mut options = LossOptions::default();
    options.reduction = Reduction::Sum;
    options.ignore_index = match targets.dtype() {
        DType::U32 => u32::MAX.into(),
        DType::I32 => i32::MAX.into(),
        _ => i64::MAX,
    };
    let sum = cross_entropy_with(logits, targets, options)?;
    (sum / targets.elem_count() as f64)?.to_dtype(logits.dtype())
}

/// PyTorch's cross-entropy, whose mean leaves out the ignored rows. The result is f32, or f64 for f64.
///
/// A target that is neither a class nor the ignored index makes the loss and its row's gradient NaN.
pub fn cross_entropy_with(
    logits: &Tensor,
    targets: &Tensor,
    options: LossOptions,
) -> Result<Tensor> {
    if checks::row_length("logits", logits)? == 0 {
        bail!("`logits` has no classes");
    }
    check(logits, targets, &options)?;
    let inputs = (logits, None, None);
    let shape = shape(&options, targets);
    if targets.elem_count() == 0 {
        let mut loss = Tensor::zeros(shape, unfused::precise(logits), logits.device())?;
        if options.reduction == Reduction::Mean && !options.empty_mean_is_zero {
            loss = (loss + f64::NAN)?;
        }
        return node::record_constant("cross-entropy", inputs, &loss);
    }
    let Some(kernels) = device::for_kernels(logits)? else {
        return unfused::cross_entropy(logits, targets, &options);
    };
    let options = for_kernels(options, targets);

    let mut call = Call::new(&kernels, logits);
    let mut loss = call.output(shape, DType::F32)?;
    let mut forward = CrossEntropy::new(call.matrix(logits)?, call.array(targets)?, loss.array);
    let mut lse = call.statistic(forward.logits, logits.track_op())?;
    (forward.loss_options, forward.lse) = (options, array_of(&lse));
    forward.workspace = call.workspace(&forward)?;
    // SAFETY: the operands are this call's.
    unsafe { call.launch(&forward, [Some(&mut loss), lse.as_mut()])? };

    let Some(lse) = lse else {
        return Ok(loss.into_tensor());
    };
    let saved = Saved {
        kernels,
        options,
        logits: logits.clone(),
        targets: targets.clone(),
        lse: lse.into_tensor(),
    };
    let backward = move |upstream: &Tensor| saved.backward(upstream);
    node::record("cross-entropy", inputs, loss.into(), backward)
}

/// That of the loss.
pub(crate) fn shape(options: &LossOptions, targets: &Tensor) -> Shape {
    match options.reduction {
        Reduction::None => targets.shape().clone(),
        _ => Shape::from(()),
    }
}

/// The kernels read a u32's bits as an i32, so a negative index must not match them.
pub(crate) fn for_kernels(mut options: LossOptions, targets: &Tensor) -> LossOptions {
    if targets.dtype() == DType::U32 {
        let index = u32::try_from(options.ignore_index);
        options.ignore_index = index.map_or(i64::MIN, |index| index.cast_signed().into());
    }
    options
}

/// `logits` may be anything that has their rows.
pub(crate) fn check(logits: &Tensor, targets: &Tensor, options: &LossOptions) -> Result<()> {
    let rows = &logits.dims()[..logits.rank() - 1];
    let indices = [DType::U32, DType::I32, DType::I64];
    checks::operand("targets", targets, logits, rows, &indices)?;
    let smoothing = options.label_smoothing;
    if !(0.0..=1.0).contains(&smoothing) {
        bail!("`label_smoothing` is {smoothing}, but must be from 0 to 1");
    }
    if let Some(cap) = options.softcap.filter(|cap| !cap.is_normal() || *cap < 0.0) {
        bail!("`softcap` is {cap}, but must be finite and positive");
    }
    checks::not_negative("z_loss", options.z_loss)
}

struct Saved {
    kernels: Device,
    options: LossOptions,
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
}

impl Saved {
    fn backward(&self, upstream: &Tensor) -> Result<Gradients> {
        let mut call = Call::new(&self.kernels, &self.logits);
        let mut gradient = call.output(self.logits.shape(), self.logits.dtype())?;
        let (logits, targets) = (call.matrix(&self.logits)?, call.array(&self.targets)?);
        let lse = call.array(&self.lse)?;
        let mut backward = CrossEntropyBackward::new(logits, targets, lse, gradient.matrix());
        (backward.loss_options, backward.upstream) = (self.options, Some(call.array(upstream)?));
        backward.workspace = call.workspace(&backward)?;
        // SAFETY: the operands are this call's.
        unsafe { call.launch(&backward, [Some(&mut gradient)])? };
        Ok([Some(gradient.into_tensor()), None, None])
    }
}
