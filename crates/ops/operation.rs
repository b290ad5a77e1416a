//! The path of a call: check the operands, choose a plan, fill the kernels' arguments, launch.
//!
//! It runs for every call, and should take far less time than the driver's launch. So the walks over
//! the operands are inlined, which drops all that an array or an absent operand does not need.
//! Strided operands and errors are left to cold functions.

use crate::{
    Extent, Launch, Operands, Placement, Plan, Problem, Profile, Survey,
    operands::{Regions, problem_of},
    plan,
};
use rowfuse_runtime::{DType, Device, Error, Matrix, Result, Stream};

/// What an operation adds to its declaration.
///
/// # Safety
/// The problem and the profile give the body room for all its stashes, and claim no better alignment
/// than they were given.
pub unsafe trait Kernels: Operands {
    /// Changes whenever the kernels do, so that tuned plans do not outlive them.
    const BUILD: &'static str = "";

    /// Checks what the declaration does not say, and adds to the problem every setting that an entry
    /// may take for granted. Shapes and types have been checked.
    fn describe(&self, _: &mut Problem) -> Result<()> {
        Ok(())
    }

    /// What the planner should know of the kernels. It must follow from the problem alone.
    fn profile(&self, _: &Survey) -> Profile {
        Profile::default()
    }

    /// The number of f32 values that must fit in the workspace.
    fn scratch_values(&self, _: &Placement) -> usize {
        0
    }

    /// Fills the kernels' arguments and launches them. If a cluster is refused it is called again, so
    /// what goes before the main kernel must bear repeating, and what comes after it must not fail so.
    ///
    /// # Safety
    /// The operands are live and have passed every check, and `launch` was made for them.
    unsafe fn queue(&self, launch: &Launch) -> Result<()>;
}

/// What every operation can do.
pub trait Operation {
    /// The plan that [`launch`](Self::launch) would use.
    fn plan(&self, device: &Device) -> Result<Plan>;

    /// The bytes of workspace that the operation needs, with its present operands and options.
    /// Its contents do not matter, and calls on one stream may share it.
    fn workspace_bytes(&self, device: &Device) -> Result<usize>;

    /// Has the driver compile the kernels that [`launch`](Self::launch) would use. That takes a tenth
    /// of a second or more, may wait for the device, and before CUDA 12.3 may fail during a capture.
    fn preload(&self, device: &Device) -> Result<()> {
        // SAFETY: this stream runs nothing.
        unsafe { self.launch(&Stream::preloading(device)) }
    }

    /// Checks the arguments and queues the kernels. Once they are loaded, it neither allocates nor
    /// synchronises.
    ///
    /// # Safety
    /// Until the stream has run the kernels, every operand is live memory of the stream's device,
    /// nothing else writes to it, and nothing else reads an output.
    unsafe fn launch(&self, stream: &Stream) -> Result<()>;
}

impl<K: Kernels> Operation for K {
    fn plan(&self, device: &Device) -> Result<Plan> {
        let given = self.launch_options().plan;
        placed(self, device, |_, placement| {
            Ok(given.unwrap_or(placement.plan))
        })
    }

    fn workspace_bytes(&self, device: &Device) -> Result<usize> {
        placed(self, device, |_, placement| {
            Ok(padded_bytes(self.scratch_values(placement)))
        })
    }

    unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let launched = placed(self, stream.device(), |problem, placement| {
            let scratch = check_memory(self, padded_bytes(self.scratch_values(placement)))?;
            // SAFETY: the caller vouches for the memory, and all else has been checked.
            unsafe { self.queue(&Launch::new(stream, problem, placement, scratch)) }
        });
        match launched {
            // SAFETY: the caller makes the same promise.
            Err(error) if error.is_cluster_too_large() => unsafe {
                launch_in_smaller_clusters(self, stream, error)
            },
            launched => launched,
        }
    }
}

/// For a stream that has only a part of the GPU. The driver tells that only by refusing a launch.
#[cold]
unsafe fn launch_in_smaller_clusters(
    operation: &impl Kernels,
    stream: &Stream,
    mut refusal: Error,
) -> Result<()> {
    let device = stream.device();
    let problem = with_profile(operation, &problem(operation)?, device);
    for placement in plan::in_smaller_clusters(&problem, device.info()) {
        let Ok(scratch) = check_memory(
            operation,
            padded_bytes(operation.scratch_values(&placement)),
        ) else {
            continue;
        };
        // SAFETY: the caller vouches for the memory, and all else has been checked.
        match unsafe { operation.queue(&Launch::new(stream, &problem, &placement, scratch)) } {
            Err(error) if error.is_cluster_too_large() => refusal = error,
            launched => return launched,
        }
    }
    Err(refusal)
}

/// Checks all but the addresses, and sums up what the plan depends on. It has no profile yet.
// This and `check_memory` unroll over the operands, so each copy takes long to compile.
#[inline(never)]
pub fn problem(operation: &impl Kernels) -> Result<Problem> {
    let mut problem = problem_of(operation)?;
    operation.describe(&mut problem)?;
    Ok(problem)
}

pub fn with_profile(operation: &impl Kernels, problem: &Problem, device: &Device) -> Problem {
    let profile = operation.profile(&Survey::new(problem, device.info().architecture));
    Problem {
        profile,
        ..*problem
    }
}

#[inline(always)]
fn placed<T>(
    operation: &impl Kernels,
    device: &Device,
    work: impl FnOnce(&Problem, &Placement) -> Result<T>,
) -> Result<T> {
    let (problem, plan) = (problem(operation)?, &operation.launch_options().plan);
    let whole = || with_profile(operation, &problem, device);
    plan::with_placement(&problem, &whole, plan, device, |placement| {
        work(&problem, placement)
    })
}

/// Checks the addresses, and returns that of the scratch: the workspace's first multiple of 16.
#[inline(never)]
pub(crate) fn check_memory(operation: &impl Operands, needed: usize) -> Result<u64> {
    let (mut regions, mut workspace) = (Regions::default(), None);
    // Inputs go first, so that an overlap is blamed on the output.
    operation.each_operand(
        #[inline(always)]
        |operand, matrix| match operand.is_output() {
            true => Ok(()),
            false => regions.add(&operand, matrix),
        },
    )?;
    operation.each_operand(
        #[inline(always)]
        |operand, matrix| {
            if operand.extent == Extent::Workspace {
                workspace = matrix.map(|matrix| (operand, matrix));
            } else if operand.is_output() {
                regions.add(&operand, matrix)?;
            }
            Ok(())
        },
    )?;
    let found = workspace.map_or(0, |(_, it)| it.columns.saturating_mul(it.dtype.size()));
    match workspace {
        _ if found < needed => Err(Error::Workspace { needed, found }),
        Some((operand, given)) if needed > 0 => {
            // The kernels touch no more of it than they need.
            regions.add(
                &operand,
                Some(Matrix::new(given.address, DType::F32, 1, needed / 4)),
            )?;
            Ok(given.address.next_multiple_of(16))
        }
        _ => Ok(0),
    }
}

/// With room to round a 4-byte aligned address up to 16.
#[inline]
pub(crate) fn padded_bytes(values: usize) -> usize {
    if values == 0 { 0 } else { 4 * values + 12 }
}
