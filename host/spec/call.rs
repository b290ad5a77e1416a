//! A case as a raw operation, once its operands have addresses.

use super::{Case, PlanChoice, Role, reach};
use rowfuse_ops::AnyOperation;
use rowfuse_runtime::{Device, Result};

/// Any of the raw operations.
pub type Call = Box<dyn AnyOperation>;

impl Case {
    /// `address` gives the place of each operand's first element.
    pub fn call(&self, address: impl Fn(Role) -> u64) -> Call {
        let mut call = self.template.clone();
        *call.options_mut() = self.options;
        for (index, (operand, _)) in self.template.operands().into_iter().enumerate() {
            if self.has(operand.name) {
                let mut matrix = self.shape(operand.name);
                matrix.address = address(operand.name);
                call.put_operand(index, matrix);
            }
        }
        call
    }

    /// The call at made-up addresses of the right alignment, which are enough to plan it.
    pub fn unplaced(&self) -> Call {
        self.call(|role| {
            let (index, _) = self.declaration(self.host(role).0);
            ((index as u64 + 1) << 40) + self.lead_bytes(role) as u64
        })
    }

    /// The case with the plan that it chooses on `device`, and the workspace for that plan.
    pub fn planned(&self, device: &Device) -> Result<Self> {
        let mut case = self.clone();
        case.options.plan = self.plan.resolve(self, device)?;
        case.plan = PlanChoice::Default;
        case.is_on_hopper = device.info().has_wgmma();
        case.workspace_bytes = case.unplaced().workspace_bytes(device)?;
        Ok(case)
    }

    /// The bytes from the aligned start of an operand's memory to its first element.
    pub fn lead_bytes(&self, role: Role) -> usize {
        let (host, after) = self.host(role);
        let shape = self.shape(host);
        (self.operands[host].shift + reach(&shape).0 + after) * shape.dtype.size()
    }
}
