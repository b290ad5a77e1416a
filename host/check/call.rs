//! A case as a raw operation, once its operands have addresses.

use super::{
    Case, Kind, PlanChoice,
    operand::{Role, Role::*},
};
use crate::{
    Device, LaunchOptions, Plan, Result, Stream, ops,
    raw::{
        Array, CrossEntropy, CrossEntropyBackward, Matrix, NormBackward, NormForward, Operation,
    },
};

/// Any of the raw operations.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Forward(NormForward),
    Backward(NormBackward),
    CrossEntropy(CrossEntropy),
    CrossEntropyBackward(CrossEntropyBackward),
}

macro_rules! on_operation {
    ($call:expr, $operation:ident => $result:expr) => {
        match $call {
            Call::Forward($operation) => $result,
            Call::Backward($operation) => $result,
            Call::CrossEntropy($operation) => $result,
            Call::CrossEntropyBackward($operation) => $result,
        }
    };
}

impl Call {
    /// `address` gives the place of each operand's first element.
    pub(super) fn new(case: &Case, address: impl Fn(Role) -> u64) -> Self {
        let matrix = |role| Matrix {
            address: address(role),
            ..case.shape(role)
        };
        let array = |role| {
            let shape = case.shape(role);
            Array::new(address(role), shape.dtype, shape.rows * shape.columns)
        };
        let any_matrix = |role| case.has(role).then(|| matrix(role));
        let any_array = |role| case.has(role).then(|| array(role));
        let workspace = any_array(Workspace).filter(|workspace| workspace.len > 0);
        match case.kind {
            Kind::Forward(norm) => Self::Forward(NormForward {
                norm,
                x: matrix(X),
                y: matrix(Y),
                eps: case.eps,
                weight: any_array(Weight),
                weight_offset: case.weight_offset,
                bias: any_array(Bias),
                rounding: case.rounding,
                residual: any_matrix(Residual),
                sum: any_matrix(Sum),
                mean: any_array(Mean),
                rstd: any_array(Rstd),
                row_indices: any_array(RowIndices),
                scale: any_array(Scale),
                scale_inv: any_array(ScaleInv),
                row_scale_inv: any_array(RowScaleInv),
                amax: any_array(Amax),
                transposed: any_matrix(Transposed),
                options: case.options,
            }),
            Kind::Backward(norm) => Self::Backward(NormBackward {
                norm,
                x: matrix(X),
                dy: matrix(Dy),
                rstd: array(Rstd),
                dx: matrix(Dx),
                mean: any_array(Mean),
                weight: any_array(Weight),
                weight_offset: case.weight_offset,
                rounding: case.rounding,
                dsum: any_matrix(Dsum),
                dweight: any_array(Dweight),
                dbias: any_array(Dbias),
                workspace,
                options: case.options,
            }),
            Kind::CrossEntropy => Self::CrossEntropy(CrossEntropy {
                logits: matrix(Logits),
                targets: array(Targets),
                loss: array(Loss),
                loss_options: case.loss,
                class_weights: any_array(ClassWeights),
                lse: any_array(Lse),
                gradient: any_matrix(Gradient),
                upstream: any_array(Upstream),
                bad_target: any_array(BadTarget),
                workspace,
                options: case.options,
            }),
            Kind::CrossEntropyBackward => Self::CrossEntropyBackward(CrossEntropyBackward {
                logits: matrix(Logits),
                targets: array(Targets),
                lse: array(Lse),
                gradient: matrix(Gradient),
                loss_options: case.loss,
                class_weights: any_array(ClassWeights),
                upstream: any_array(Upstream),
                holds_unit_gradient: case.holds_unit_gradient,
                workspace,
                options: case.options,
            }),
        }
    }

    /// The call at made-up addresses of the right alignment, which are enough to plan it.
    pub(super) fn unplaced(case: &Case) -> Self {
        Self::new(case, |role| {
            ((case.host(role).0 as u64 + 1) << 40) + case.lead_bytes(role) as u64
        })
    }

    pub fn options(&mut self) -> &mut LaunchOptions {
        on_operation!(self, operation => &mut operation.options)
    }

    pub fn plan(&self, device: &Device) -> Result<Plan> {
        on_operation!(self, operation => operation.plan(device))
    }

    pub(super) fn candidates(&self, device: &Device) -> Result<Vec<Plan>> {
        on_operation!(self, operation => ops::candidates(operation, device))
    }

    /// # Safety
    /// As for [`Operation::launch`].
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller makes the same promises.
        on_operation!(self, operation => unsafe { operation.launch(stream) })
    }
}

impl Case {
    /// The case with the plan that it chooses on `device`, and the workspace for that plan.
    pub(super) fn planned(&self, device: &Device) -> Result<Self> {
        let mut case = self.clone();
        case.options.plan = self.plan.resolve(self, device)?;
        case.plan = PlanChoice::Default;
        case.workspace_bytes =
            on_operation!(Call::unplaced(&case), operation => operation.workspace_bytes(device))?;
        Ok(case)
    }
}
