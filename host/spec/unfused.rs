//! An unfused baseline: the steps that an eager framework takes, each a kernel of its own.

use super::{
    Call,
    tables::{as_column, table, thread_for_each},
};
use rowfuse_device::{Grid, WARP_SIZE};
use rowfuse_ops::launch_entry;
use rowfuse_rows::Entries;
use rowfuse_runtime::{Array, DType, Matrix, Result, Stream};
use tool_kernels::bench::{
    unfused::*,
    view::{REDUCE_SHARED_BYTES, Table},
};

/// It reads and writes the operands of the fused calls, of which none is then in place.
#[derive(Debug)]
pub struct Unfused {
    /// The intermediate values for a type, M and N. A buffer is used again once its value is dead,
    /// as under a caching allocator. So their size is the peak.
    pub scratch: fn(DType, usize, usize) -> Vec<Matrix>,
    pub queue: fn(&Steps, &[Call], &[Matrix]) -> Result<()>,
    /// The error that rounding between steps may add, in units of the type's epsilon.
    pub slack: f64,
}

const MAP_THREADS: u32 = 256;
const REDUCE_THREADS: u32 = 1024;

/// A queue of steps. Their matrices are of one type, or f32.
pub struct Steps<'a> {
    stream: &'a Stream,
    dtype: DType,
}

impl<'a> Steps<'a> {
    /// # Safety
    /// Every operand that a step is given stays live until the step has run. An output overlaps an
    /// input only in `map`, and then element for element.
    pub unsafe fn new(stream: &'a Stream, dtype: DType) -> Self {
        Self { stream, dtype }
    }

    /// An input with one row, or one column, is repeated to the shape of `out`.
    pub fn map(
        &self,
        out: Matrix,
        formula: Formula,
        inputs: &[Matrix],
        constant: f32,
    ) -> Result<()> {
        let mut args = MapArgs {
            inputs: Default::default(),
            out: table(out),
            formula,
            constant,
        };
        for (slot, &input) in args.inputs.iter_mut().zip(inputs) {
            *slot = broadcast(table(input), args.out);
        }
        let threads = threads_for(args.out.columns, MAP_THREADS);
        let blocks = args.out.rows * args.out.columns.div_ceil(BATCH * threads);
        self.launch(&MAP, Grid::new(blocks, threads), &args)
    }

    pub fn reduce_rows(
        &self,
        out: Array,
        fold: Fold,
        input: Matrix,
        shift: Option<Array>,
        scale: f32,
    ) -> Result<()> {
        let args = ReduceArgs {
            input: table(input),
            shift: shift.map(as_column).map(table).unwrap_or_default(),
            out: table(as_column(out)),
            fold,
            scale,
        };
        let threads = threads_for(args.input.columns.div_ceil(4), REDUCE_THREADS);
        let grid = Grid::new(args.input.rows, threads).with_shared_bytes(REDUCE_SHARED_BYTES);
        self.launch(&REDUCE_ROWS, grid, &args)
    }

    /// Shares the input's rows out among those of `out`, and sums each share.
    pub fn sum_columns(&self, out: Matrix, input: Matrix) -> Result<()> {
        let (input, out) = (table(input), table(out));
        let batches = input.rows.div_ceil(out.rows * BATCH);
        let mut grid = thread_for_each(out.columns);
        grid.blocks.x *= out.rows;
        self.launch(
            &SUM_COLUMNS,
            grid,
            &ColumnSumArgs {
                input,
                out,
                batches,
            },
        )
    }

    pub fn likelihood(
        &self,
        losses: Array,
        gradient: Matrix,
        log_probabilities: Matrix,
        targets: Array,
    ) -> Result<()> {
        let low_words = Matrix::new(targets.address, DType::I32, targets.len, 2);
        let args = LikelihoodArgs {
            log_probabilities: table(log_probabilities),
            targets: table(low_words),
            losses: table(as_column(losses)),
            gradient: table(gradient),
        };
        self.launch(&LIKELIHOOD, thread_for_each(args.losses.rows), &args)
    }

    fn launch<Args: Copy>(&self, kernel: &Entries<Args>, grid: Grid, args: &Args) -> Result<()> {
        // SAFETY: whoever made `self` vouches for the operands, and each step sizes its own grid.
        unsafe { launch_entry(self.stream, kernel, self.dtype, &grid, *args) }
    }
}

/// Whole warps that cover `columns` in one batch, up to a limit.
fn threads_for(columns: u32, limit: u32) -> u32 {
    columns
        .div_ceil(BATCH)
        .next_multiple_of(WARP_SIZE)
        .min(limit)
}

fn broadcast(mut input: Table, out: Table) -> Table {
    if input.rows == 1 {
        (input.rows, input.row_stride) = (out.rows, 0);
    }
    if input.columns == 1 {
        (input.columns, input.column_stride) = (out.columns, 0);
    }
    input
}
