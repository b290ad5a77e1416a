//! The path of a call: check the arguments, choose a plan, fill the kernels' arguments, launch.
//!
//! It runs for every call, and should take far less time than the driver's launch. So the helpers
//! that look at one operand are inlined, which drops all that an array or an absent operand does
//! not need. Strided operands and errors are left to cold functions.

mod checks;
mod cross_entropy;
mod norm_backward;
mod norm_forward;
mod overlap;
mod views;

use crate::{
    DType, Device, Error, LaunchOptions, Plan, Result, Stream,
    plan::{self, Placement, Problem},
    raw::{Array, Matrix},
};
use overlap::{Regions, Role};

/// What differs between the operations. No other crate can name it, which seals `raw::Operation`.
pub trait Kernels {
    /// Checks all but the addresses, and sums up what the plan depends on.
    #[doc(hidden)]
    fn problem(&self) -> Result<Problem>;

    #[doc(hidden)]
    fn launch_options(&self) -> &LaunchOptions;

    /// Lists the operands, other than the workspace.
    #[doc(hidden)]
    fn regions<'a>(&'a self, regions: &mut Regions<'a>) -> Result<()>;

    /// The workspace that was given, and the number of f32 values that must fit in it.
    #[doc(hidden)]
    fn scratch(&self, _: &Problem, _: &Placement) -> (Option<Array>, usize) {
        (None, 0)
    }

    /// # Safety
    /// The operands are live and have passed every check, and `scratch` is 16-byte aligned memory
    /// for as many values as were asked for.
    #[doc(hidden)]
    unsafe fn queue(
        &self,
        on: &Stream,
        problem: &Problem,
        at: &Placement,
        scratch: u64,
    ) -> Result<()>;
}

/// An array or a matrix.
pub trait Operand {
    fn matrix(&self) -> Matrix;
}

impl<T: Copy + Into<Matrix>> Operand for T {
    #[inline(always)]
    fn matrix(&self) -> Matrix {
        (*self).into()
    }
}

pub fn plan<K: Kernels + ?Sized>(operation: &K, device: &Device) -> Result<Plan> {
    let given = operation.launch_options().plan;
    placed(operation, device, |_, placement| {
        Ok(given.unwrap_or(placement.plan))
    })
}

pub fn workspace_bytes<K: Kernels + ?Sized>(operation: &K, device: &Device) -> Result<usize> {
    placed(operation, device, |problem, placement| {
        Ok(padded_bytes(operation.scratch(problem, placement).1))
    })
}

/// The legal plans that are worth timing, the default one first.
pub fn candidates<K: Kernels + ?Sized>(operation: &K, device: &Device) -> Result<Vec<Plan>> {
    plan::candidates(&operation.problem()?, device.info())
}

/// Text that is equal for two operations if the same plans suit both.
pub fn problem_key<K: Kernels + ?Sized>(operation: &K) -> Result<String> {
    Ok(operation.problem()?.to_string())
}

/// # Safety
/// As for `raw::Operation::launch`.
pub unsafe fn launch<K: Kernels + ?Sized>(operation: &K, stream: &Stream) -> Result<()> {
    placed(operation, stream.device(), |problem, placement| {
        let (given, values) = operation.scratch(problem, placement);
        let needed = padded_bytes(values);
        // The kernels touch no more of it than they need.
        let used = |array: Array| Array::new(array.address, DType::F32, needed / 4);
        let workspace = given.filter(|_| needed > 0).map(used);

        let mut regions = Regions::default();
        operation.regions(&mut regions)?;
        let found = given.map_or(0, |array| array.len.saturating_mul(array.dtype.size()));
        if found < needed {
            return Err(Error::Workspace { needed, found });
        }
        regions.add("workspace", Role::Output, workspace.as_ref())?;
        let scratch = workspace.map_or(0, |array| array.address.next_multiple_of(16));
        // SAFETY: the caller vouches for the memory, and all else has been checked.
        unsafe { operation.queue(stream, problem, placement, scratch) }
    })
}

#[inline(always)]
fn placed<K: Kernels + ?Sized, T>(
    operation: &K,
    device: &Device,
    work: impl FnOnce(&Problem, &Placement) -> Result<T>,
) -> Result<T> {
    let (problem, plan) = (operation.problem()?, &operation.launch_options().plan);
    plan::with_placement(&problem, plan, device, |placement| {
        work(&problem, placement)
    })
}

/// With room to round a 4-byte aligned address up to 16.
fn padded_bytes(values: usize) -> usize {
    if values == 0 { 0 } else { 4 * values + 12 }
}
