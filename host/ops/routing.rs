//! What the head and the experts share: the sort of tokens into slots, and kernels with a warp for each.

use gpu_kernels::routing::{self, Args, Either, Indices, SORT};
use rowfuse_device::WARP_SIZE;
use rowfuse_ops::product::{Matrices, ProductLaunch, Scratch, slice, slice_mut};
use rowfuse_runtime::{Array, DType, Grid, Matrix, Result, Stack};
use rowfuse_tiles::Piece;

/// The most groups. The sort has a word of shared memory for each.
pub const MOST_GROUPS: usize = 8192;

/// The slots that so many entries may take, with the padding of each group that has some.
pub fn capacity(entries: usize, groups: usize, step: u32) -> usize {
    let padding = groups.min(entries) * (step as usize - 1);
    entries.saturating_add(padding) / step as usize * step as usize
}

/// A list of at most so many pieces, and its end.
pub fn list(scratch: &mut Scratch, pieces: usize) -> Array {
    scratch.array(DType::I32, (pieces + 1) * Piece::WORDS)
}

/// A grid with at least so many warps.
pub fn warps(count: usize) -> Grid {
    const IN_BLOCK: usize = 4;
    Grid::new(count.div_ceil(IN_BLOCK) as u32, IN_BLOCK as u32 * WARP_SIZE)
}

/// One block, in which no thread has many of these values.
pub fn block_for(values: usize) -> u32 {
    values
        .div_ceil(4)
        .clamp(1, 1024)
        .next_multiple_of(WARP_SIZE as usize) as u32
}

pub fn one(matrix: impl Into<Option<Matrix>>) -> Option<Stack> {
    matrix.into().as_ref().map(Stack::from)
}

/// # Safety
/// The matrix is live while a kernel has the result.
pub unsafe fn either(name: &'static str, matrix: Option<Matrix>) -> Result<Either> {
    // SAFETY: the caller makes the same promise.
    unsafe {
        Ok(Either(
            Matrices::output(name, one(matrix))?,
            Matrices::output(name, one(matrix))?,
        ))
    }
}

/// # Safety
/// As for [`either`].
pub unsafe fn indices(array: impl Into<Option<Array>> + Copy) -> Indices {
    // SAFETY: the caller makes the same promise.
    unsafe { Indices(slice(array), slice(array)) }
}

/// The workspace of a sort.
#[derive(Clone, Copy)]
pub struct Routes {
    entries: Array,
    pub slots: Array,
    pub used: Array,
    /// Each group's slots as rows, and as steps along K. With none, all indices make one group.
    pub lists: Option<[Array; 2]>,
    groups: usize,
    step: u32,
}

impl Routes {
    /// Each group's slots are padded to a multiple of `step`.
    pub fn new(scratch: &mut Scratch, entries: usize, groups: Option<usize>, step: u32) -> Self {
        Self {
            entries: scratch.array(DType::I32, capacity(entries, groups.unwrap_or(1), step)),
            slots: scratch.array(DType::I32, entries),
            used: scratch.array(DType::I32, 1),
            lists: groups.map(|groups| [list(scratch, groups), list(scratch, groups - 1)]),
            groups: groups.unwrap_or(1),
            step,
        }
    }

    pub fn capacity(&self) -> usize {
        self.entries.len
    }

    /// Queues the sort, and gives its results as later kernels take them.
    ///
    /// # Safety
    /// All the arrays are live.
    pub unsafe fn sort(
        &self,
        launch: &ProductLaunch,
        (keys, skipped): (impl Into<Option<Array>> + Copy, i64),
        bad_index: Option<Array>,
    ) -> Result<routing::Routes> {
        let threads = block_for(self.slots.len);
        let shared_bytes = 4 * (self.groups as u32 + threads / WARP_SIZE);
        let grid = Grid::new(self.groups as u32, threads).with_shared_bytes(shared_bytes);
        // SAFETY: the caller makes the same promise.
        unsafe {
            let routes = routing::Routes {
                entries: slice_mut(self.entries),
                slots: slice_mut(self.slots),
                used: slice_mut(self.used),
            };
            let args = Args {
                indices: indices(keys),
                skipped,
                is_one_group: self.lists.is_none(),
                step: self.step,
                routes,
                by_rows: slice_mut(self.lists.map(|it| it[0])),
                by_depth: slice_mut(self.lists.map(|it| it[1])),
                bad_index: slice_mut(bad_index),
            };
            launch.beside(&SORT, DType::Bf16, grid, args)?;
            Ok(routes)
        }
    }
}
