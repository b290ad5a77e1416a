//! Gated linear units.

use crate::{
    call::{Call, Output},
    checks, device, node, unfused,
};
use candle_core::{D::Minus1, Result, Tensor, bail};
use candle_nn::Activation;
use rowfuse::{
    Device,
    raw::{Glu, GluBackward, Matrix},
};

/// `activation(gate) * up`, for two tensors of one shape and dtype.
///
/// SiLU and the two kinds of GELU are fused. Any other activation runs as candle's operations.
pub fn glu(gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
    checks::row_length("gate", gate)?;
    checks::operand("up", up, gate, gate.dims(), &[gate.dtype()])?;
    let inputs = (gate, Some(up), None);
    if gate.elem_count() == 0 {
        return node::record_constant("glu", inputs, &gate.zeros_like()?);
    }
    let Some(fused) = Fused::new(gate, up, activation)? else {
        return unfused::glu(gate, up, activation);
    };
    node::record("glu", inputs, fused.forward()?.into(), move |dy| {
        let [dgate, dup] = fused.gradients(dy)?;
        let [gate, up] = [&fused.gate, &fused.up].map(Tensor::track_op);
        Ok([gate.then_some(dgate), up.then_some(dup), None])
    })
}

/// [`candle_nn::ops::swiglu`]: `silu(gate) * up`, where these are the halves of x's last dimension.
pub fn swiglu(x: &Tensor) -> Result<Tensor> {
    let columns = checks::row_length("x", x)?;
    if columns % 2 != 0 {
        bail!("`x` has rows of {columns}, which have no halves");
    }
    let (half, last, inputs) = (columns / 2, x.rank() - 1, (x, None, None));
    let (gate, up) = (x.narrow(Minus1, 0, half)?, x.narrow(Minus1, half, half)?);
    if x.elem_count() == 0 {
        return node::record_constant("swiglu", inputs, &gate.zeros_like()?);
    }
    let Some(fused) = Fused::new(&gate, &up, Activation::Silu)? else {
        return unfused::glu(&gate, &up, Activation::Silu);
    };
    let shape = x.shape().clone();
    node::record("swiglu", inputs, fused.forward()?.into(), move |dy| {
        let call = Call::new(&fused.kernels, dy);
        let mut dx = call.output(&shape, dy.dtype())?;
        let half_from = |first| dx.view(|layout| layout.narrow(last, first, half));
        let gradients = [half_from(0)?, half_from(half)?];
        // SAFETY: the matrices are the halves of the output.
        unsafe { fused.backward(call, dy, gradients, [Some(&mut dx), None])? };
        Ok([Some(dx.into_tensor()), None, None])
    })
}

/// None if no kernel has it.
pub fn for_kernels(activation: Activation) -> Option<rowfuse::Activation> {
    match activation {
        Activation::Silu | Activation::Swish => Some(rowfuse::Activation::Silu),
        Activation::Gelu => Some(rowfuse::Activation::Gelu),
        Activation::NewGelu | Activation::GeluPytorchTanh => Some(rowfuse::Activation::GeluTanh),
        _ => None,
    }
}

pub struct Fused {
    pub kernels: Device,
    pub activation: rowfuse::Activation,
    pub gate: Tensor,
    pub up: Tensor,
}

impl Fused {
    /// None if no kernel takes these.
    fn new(gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Option<Self>> {
        let Some(activation) = for_kernels(activation) else {
            return Ok(None);
        };
        Ok(device::for_kernels(gate)?.map(|kernels| Self {
            kernels,
            activation,
            gate: gate.clone(),
            up: up.clone(),
        }))
    }

    fn forward(&self) -> Result<Output> {
        let mut call = Call::new(&self.kernels, &self.gate);
        let mut y = call.output(self.gate.shape(), self.gate.dtype())?;
        let (gate, up) = (call.matrix(&self.gate)?, call.matrix(&self.up)?);
        let forward = Glu::new(self.activation, gate, up, y.matrix());
        // SAFETY: the operands are this call's.
        unsafe { call.launch(&forward, [Some(&mut y)])? };
        Ok(y)
    }

    /// Those of the gate and of up.
    pub fn gradients(&self, dy: &Tensor) -> Result<[Tensor; 2]> {
        let call = Call::new(&self.kernels, dy);
        let output = || call.output(dy.shape(), dy.dtype());
        let (mut dgate, mut dup) = (output()?, output()?);
        let gradients = [dgate.matrix(), dup.matrix()];
        // SAFETY: each matrix is one of the outputs.
        unsafe { self.backward(call, dy, gradients, [Some(&mut dgate), Some(&mut dup)])? };
        Ok([dgate, dup].map(Output::into_tensor))
    }

    /// # Safety
    /// `dgate` and `dup` lie in `outputs`, which come from `call`.
    unsafe fn backward(
        &self,
        mut call: Call,
        dy: &Tensor,
        [dgate, dup]: [Matrix; 2],
        outputs: [Option<&mut Output>; 2],
    ) -> Result<()> {
        let (gate, up) = (call.matrix(&self.gate)?, call.matrix(&self.up)?);
        let backward = GluBackward::new(self.activation, gate, up, call.matrix(dy)?, dgate, dup);
        // SAFETY: the inputs are this call's, and the caller vouches for the outputs.
        unsafe { call.launch(&backward, outputs) }
    }
}
