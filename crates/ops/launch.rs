//! What an operation is given to launch its kernels with.

use crate::{Placement, Problem, Views, operands::precision};
use rowfuse_device::Kernel;
use rowfuse_rows::{Entries, Tiling};
use rowfuse_runtime::{DType, Error, Grid, Result, Stream};

/// A call that has been checked and planned.
#[non_exhaustive]
pub struct Launch<'a> {
    pub stream: &'a Stream,
    pub problem: &'a Problem,
    pub placement: &'a Placement,
    pub views: Views,
    /// The address of room for as many f32 values as were asked for. It is a multiple of 16.
    pub scratch: u64,
}

impl<'a> Launch<'a> {
    #[inline]
    pub(crate) fn new(
        stream: &'a Stream,
        problem: &'a Problem,
        placement: &'a Placement,
        scratch: u64,
    ) -> Self {
        Self {
            stream,
            problem,
            placement,
            views: Views::new(problem),
            scratch,
        }
    }

    /// How the main kernel shares out its rows.
    #[inline]
    pub fn tiling(&self) -> Tiling {
        // SAFETY: it reaches a kernel only through a launch whose caller vouches for the grid.
        unsafe { Tiling::new(self.placement.tiling, self.views.precision()) }
    }

    /// Queues the main kernel, unless there is no row.
    ///
    /// # Safety
    /// The arguments hold this launch's tiling, and its views of the operation's operands.
    pub unsafe fn main<Args: Copy>(&self, entries: &Entries<Args>, args: Args) -> Result<()> {
        if self.problem.shape.rows == 0 {
            return Ok(());
        }
        // SAFETY: the placement was made for these operands.
        unsafe { self.on_grid(entries, &self.placement.grid, args) }
    }

    /// Queues a kernel of the problem's element type.
    ///
    /// # Safety
    /// As for [`launch_entry`].
    pub unsafe fn on_grid<Args: Copy>(
        &self,
        entries: &Entries<Args>,
        grid: &Grid,
        args: Args,
    ) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { launch_entry(self.stream, entries, self.problem.dtype, grid, args) }
    }
}

/// Queues the most specialised of `entries` that takes these arguments.
///
/// # Safety
/// The arguments describe live memory, and `grid` is the one that they were made for.
pub unsafe fn launch_entry<Args: Copy>(
    stream: &Stream,
    entries: &Entries<Args>,
    dtype: DType,
    grid: &Grid,
    args: Args,
) -> Result<()> {
    let parameters = (args,);
    let kernel = select(entries, dtype, &parameters.0)?;
    // SAFETY: the entry was selected for these arguments, and the caller vouches for the rest.
    unsafe { stream.launch_unchecked(kernel, grid, &parameters) }
}

#[inline(always)]
pub(crate) fn select<Args>(
    entries: &Entries<Args>,
    dtype: DType,
    args: &Args,
) -> Result<&'static Kernel<(Args,)>> {
    let entry = precision(dtype).and_then(|precision| entries.select(precision, args));
    let entry = entry.ok_or_else(|| Error::invalid("dtype", format!("no kernel for {dtype}")))?;
    Ok(&entry.kernel)
}
