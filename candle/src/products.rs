//! Matrix products with what follows them.

use crate::{
    call::{Call, Output, array_of},
    checks, device,
    glu::{self, Fused},
    loss::{self, LossOptions},
    node::{self, Gradients},
};
use candle_core::{DType, Result, Tensor, bail};
use candle_nn::Activation;
use rowfuse::{
    Device,
    raw::{Linear, LinearCrossEntropy, LinearGlu},
};

/// [`glu`](glu::glu) of `x · gate_weightᵀ` and `x · up_weightᵀ`, whose weights are N x K.
///
/// It is one kernel on Hopper, in f16 or bf16, if N and K are multiples of 8. Otherwise the products are
/// candle's.
pub fn linear_glu(
    x: &Tensor,
    gate_weight: &Tensor,
    up_weight: &Tensor,
    activation: Activation,
) -> Result<Tensor> {
    let dims = result_dims("x", x, "gate_weight", gate_weight)?;
    checks::operand("up_weight", up_weight, x, gate_weight.dims(), &[x.dtype()])?;
    let takes = |it: &Device| it.info().has_wgmma() && dims[x.rank() - 1].is_multiple_of(8);
    let kernels = kernels_for(x, gate_weight)?.filter(takes);
    let Some((kernels, activation)) = kernels.zip(glu::for_kernels(activation)) else {
        return glu::glu(
            &linear(x, gate_weight, &dims)?,
            &linear(x, up_weight, &dims)?,
            activation,
        );
    };

    let operands = [x, gate_weight, up_weight].map(Tensor::clone);
    let is_trained = operands.iter().any(Tensor::track_op);
    let mut call = Call::new(&kernels, x);
    let output = || call.output(&dims[..], x.dtype());
    let side = || is_trained.then(output).transpose();
    let (mut y, mut gate, mut up) = (output()?, side()?, side()?);
    let (rows, weights) = (
        call.packets(x)?,
        [call.packets(gate_weight)?, call.packets(up_weight)?],
    );
    let mut forward = LinearGlu::new(activation, rows, weights[0], weights[1], y.matrix());
    [forward.gate, forward.up] = [&gate, &up].map(|it| it.as_ref().map(Output::matrix));
    // SAFETY: the operands are this call's.
    unsafe { call.launch(&forward, [Some(&mut y), gate.as_mut(), up.as_mut()])? };

    let Some((gate, up)) = gate.zip(up) else {
        return Ok(y.into_tensor());
    };
    let (gate, up) = (gate.into_tensor(), up.into_tensor());
    let unit = Fused {
        kernels,
        activation,
        gate,
        up,
    };
    let inputs = (x, Some(gate_weight), Some(up_weight));
    node::record("linear-glu", inputs, y.into(), move |dy| {
        let ([x, gate_weight, up_weight], [dgate, dup]) = (&operands, unit.gradients(dy)?);
        let gradient =
            |of, is_weight, first, second| product(&unit.kernels, of, is_weight, first, second);
        Ok([
            gradient(x, false, [&dgate, gate_weight], Some([&dup, up_weight]))?,
            gradient(gate_weight, true, [&dgate, x], None)?,
            gradient(up_weight, true, [&dup, x], None)?,
        ])
    })
}

/// The gradient of a linear's input or weight, if it needs one: the product of a pair, plus that of a second.
fn product(
    kernels: &Device,
    of: &Tensor,
    is_weight: bool,
    [dy, other]: [&Tensor; 2],
    second: Option<[&Tensor; 2]>,
) -> Result<Option<Tensor>> {
    let mut call = Call::new(kernels, of);
    let Some(mut gradient) = call.gradient(Some(of))? else {
        return Ok(None);
    };
    let mut linear = Linear::new(call.packets(dy)?, call.packets(other)?, gradient.matrix());
    (linear.transposed_x, linear.transposed_weight) = (is_weight, true);
    if let Some([dy, other]) = second {
        (linear.low_x, linear.low_weight) = (Some(call.packets(dy)?), Some(call.packets(other)?));
    }
    linear.workspace = call.workspace(&linear)?;
    // SAFETY: the operands are this call's.
    unsafe { call.launch(&linear, [Some(&mut gradient)])? };
    Ok(Some(gradient.into_tensor()))
}

/// [`cross_entropy_with`](loss::cross_entropy_with) of `input · weightᵀ + bias`, whose weight is N x K.
///
/// In f16 or bf16, if K is a multiple of 8, it never holds all the logits: the backward makes them
/// again, a chunk at a time. Otherwise the product is candle's.
pub fn linear_cross_entropy(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
    options: LossOptions,
) -> Result<Tensor> {
    let dims = result_dims("input", input, "weight", weight)?;
    if let Some(bias) = bias {
        checks::operand("bias", bias, input, &weight.dims()[..1], &[input.dtype()])?;
    }
    loss::check(input, targets, &options)?;
    let Some(kernels) = kernels_for(input, weight)? else {
        let logits = linear(input, weight, &dims)?;
        let logits = bias.map_or(Ok(logits.clone()), |bias| logits.broadcast_add(bias))?;
        return loss::cross_entropy_with(&logits, targets, options);
    };
    let head = Head {
        kernels,
        options: loss::for_kernels(options, targets),
        input: input.clone(),
        weight: weight.clone(),
        bias: bias.cloned(),
        targets: targets.clone(),
    };
    let (loss, inputs) = (head.run(None)?.0.into(), (input, Some(weight), bias));
    let backward = move |upstream: &Tensor| Ok(head.run(Some(upstream))?.1);
    node::record("linear-cross-entropy", inputs, loss, backward)
}

struct Head {
    kernels: Device,
    options: LossOptions,
    input: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    targets: Tensor,
}

impl Head {
    /// The loss, and with its `upstream` gradient, those of the operands.
    fn run(&self, upstream: Option<&Tensor>) -> Result<(Output, Gradients)> {
        let mut call = Call::new(&self.kernels, &self.input);
        let mut loss = call.output(loss::shape(&self.options, &self.targets), DType::F32)?;
        let mut dinput = call.gradient(upstream.and(Some(&self.input)))?;
        let mut dweight = call.gradient(upstream.and(Some(&self.weight)))?;
        let trained_bias = upstream.and(self.bias.as_ref()).filter(|it| it.track_op());
        let mut dbias = trained_bias
            .map(|it| call.output(it.shape(), DType::F32))
            .transpose()?;

        let (input, weight) = (call.packets(&self.input)?, call.packets(&self.weight)?);
        let mut head =
            LinearCrossEntropy::new(input, weight, call.array(&self.targets)?, loss.array);
        (head.loss_options, head.dbias) = (self.options, array_of(&dbias));
        head.bias = call.optional_array(self.bias.as_ref())?;
        head.upstream = call.optional_array(upstream)?;
        [head.dinput, head.dweight] = [&dinput, &dweight].map(|it| it.as_ref().map(Output::matrix));
        head.workspace = call.workspace(&head)?;
        let outputs = [
            Some(&mut loss),
            dinput.as_mut(),
            dweight.as_mut(),
            dbias.as_mut(),
        ];
        // SAFETY: the operands are this call's.
        unsafe { call.launch(&head, outputs)? };

        let [dinput, dweight, dbias] =
            [dinput, dweight, dbias].map(|it| it.map(Output::into_tensor));
        let dbias = dbias
            .map(|it| it.to_dtype(self.input.dtype()))
            .transpose()?;
        Ok((loss, [dinput, dweight, dbias]))
    }
}

/// Checks a weight against its input, and gives the dimensions of their product.
fn result_dims(x_name: &str, x: &Tensor, name: &str, weight: &Tensor) -> Result<Vec<usize>> {
    let depth = checks::row_length(x_name, x)?;
    let &[rows, _] = weight.dims() else {
        bail!(
            "`{name}` has shape {:?}, but must be a matrix",
            weight.dims()
        );
    };
    checks::operand(name, weight, x, &[rows, depth], &[x.dtype()])?;
    Ok([&x.dims()[..x.rank() - 1], &[rows]].concat())
}

/// The device, if its tensor cores take these factors.
fn kernels_for(x: &Tensor, weight: &Tensor) -> Result<Option<Device>> {
    let is_taken = matches!(x.dtype(), DType::F16 | DType::BF16)
        && weight.dims()[1].is_multiple_of(8)
        && x.elem_count().min(weight.elem_count()) > 0;
    Ok(device::for_kernels(x)?.filter(|_| is_taken))
}

/// candle's `x · weightᵀ`, of these dimensions. Its CPU has no product in bf16.
fn linear(x: &Tensor, weight: &Tensor, dims: &[usize]) -> Result<Tensor> {
    if x.elem_count().min(weight.elem_count()) == 0 {
        let zeros = Tensor::zeros(dims, x.dtype(), x.device())?;
        return node::record_constant("linear", (x, Some(weight), None), &zeros);
    }
    let dtype = match x.dtype() {
        DType::BF16 if x.device().is_cpu() => DType::F32,
        dtype => dtype,
    };
    let rows = x.to_dtype(dtype)?.reshape(((), weight.dims()[1]))?;
    let y = rows.matmul(&weight.to_dtype(dtype)?.contiguous()?.t()?)?;
    y.reshape(dims)?.to_dtype(x.dtype())
}
