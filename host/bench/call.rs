//! One call of the library, whichever operation it is.

use crate::{
    Device, LaunchOptions, Plan, Result, Stream,
    raw::{Array, CrossEntropy, NormBackward, NormForward, Operation},
};

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Forward(NormForward),
    Backward(NormBackward),
    Loss(CrossEntropy),
}

/// Evaluates the same expression on whichever operation a call holds.
macro_rules! with_operation {
    ($call:expr, $operation:ident => $body:expr) => {
        match $call {
            Call::Forward($operation) => $body,
            Call::Backward($operation) => $body,
            Call::Loss($operation) => $body,
        }
    };
}

pub(super) use with_operation;

impl Call {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Forward(_) => "forward",
            Self::Backward(_) => "backward",
            Self::Loss(_) => "loss",
        }
    }

    pub fn options_mut(&mut self) -> &mut LaunchOptions {
        with_operation!(self, operation => &mut operation.options)
    }

    pub fn set_workspace(&mut self, workspace: Array) {
        match self {
            Self::Forward(_) => {}
            Self::Backward(backward) => backward.workspace = Some(workspace),
            Self::Loss(loss) => loss.workspace = Some(workspace),
        }
    }

    pub fn plan(&self, device: &Device) -> Result<Plan> {
        with_operation!(self, operation => operation.plan(device))
    }

    pub fn workspace_bytes(&self, device: &Device) -> Result<usize> {
        with_operation!(self, operation => operation.workspace_bytes(device))
    }

    /// # Safety
    /// As for [`Operation::launch`].
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller makes the same promises.
        with_operation!(self, operation => unsafe { operation.launch(stream) })
    }
}
