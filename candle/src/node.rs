//! Puts a kernel's result into candle's graph.
//!
//! candle gives the gradient of every node a zero-filled tensor and an addition, even that of a
//! reshape. So an operation is one node, and its views and copies are of detached tensors.

use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, Layout, MetalStorage, Result, Shape, Storage, Tensor, bail,
};
use std::sync::{Mutex, PoisonError};

/// In the order of the inputs. Each input that candle tracks must have one.
pub type Gradients = [Option<Tensor>; 3];

/// Makes `value` a function of up to three inputs. `backward` gets its gradient, and holds whatever
/// the forward has saved.
pub fn record(
    name: &'static str,
    (first, second, third): (&Tensor, Option<&Tensor>, Option<&Tensor>),
    value: (Storage, Shape),
    backward: impl Fn(&Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let node = Node {
        name,
        value: Mutex::new(Some(value)),
        backward,
    };
    // An absent input repeats the first, and gets no gradient.
    first.apply_op3(second.unwrap_or(first), third.unwrap_or(first), node)
}

/// The result of an operation whose first input is empty: all gradients are zero. Left to candle's
/// operations, some would be missing.
pub fn record_constant(
    name: &'static str,
    inputs: (&Tensor, Option<&Tensor>, Option<&Tensor>),
    value: &Tensor,
) -> Result<Tensor> {
    let (storage, layout) = value.storage_and_layout();
    let value = (storage.try_clone(layout)?, value.shape().clone());
    let kept = [Some(inputs.0), inputs.1, inputs.2].map(|input| input.cloned());
    record(name, inputs, value, move |_| {
        let zeros = |at: usize| kept[at].as_ref().map(Tensor::zeros_like).transpose();
        Ok([zeros(0)?, zeros(1)?, zeros(2)?])
    })
}

/// A custom operation has one output and no saved context. This one's forward has run already, with
/// all the outputs that it needs, and only hands over the first.
struct Node<B> {
    name: &'static str,
    value: Mutex<Option<(Storage, Shape)>>,
    backward: B,
}

macro_rules! hand_over {
    ($forward:ident, $kind:ident, $storage:ty) => {
        fn $forward(
            &self,
            _: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
        ) -> Result<($storage, Shape)> {
            let mut value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
            match value.take() {
                Some((Storage::$kind(storage), shape)) => Ok((storage, shape)),
                _ => bail!("{} has no result on this device", self.name),
            }
        }
    };
}

impl<B: Fn(&Tensor) -> Result<Gradients>> CustomOp3 for Node<B> {
    fn name(&self) -> &'static str {
        self.name
    }

    hand_over!(cpu_fwd, Cpu, CpuStorage);
    hand_over!(cuda_fwd, Cuda, CudaStorage);
    hand_over!(metal_fwd, Metal, MetalStorage);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        (self.backward)(gradient).map(Into::into)
    }
}
