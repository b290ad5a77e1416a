//! Launches the one-step kernels.

use crate::{
    DType, Result, Stream,
    bench::data::{as_column, table, thread_for_each},
    raw::{Array, Matrix},
};
use gpu_kernels::{
    bench::{
        unfused::*,
        view::{REDUCE_SHARED_BYTES, Table},
    },
    device::WARP_SIZE,
    entry::{Grid, Kernel},
};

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
        self.launch(&MAP, Grid::new(blocks, [threads, 1]), &args)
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
        let grid = Grid {
            shared_bytes: REDUCE_SHARED_BYTES,
            ..Grid::new(args.input.rows, [threads, 1])
        };
        self.launch(&REDUCE_ROWS, grid, &args)
    }

    /// Shares the input's rows out among those of `out`, and sums each share.
    pub fn sum_columns(&self, out: Matrix, input: Matrix) -> Result<()> {
        let (input, out) = (table(input), table(out));
        let batches = input.rows.div_ceil(out.rows * BATCH);
        let mut grid = thread_for_each(out.columns);
        grid.blocks *= out.rows;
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

    fn launch<Args>(&self, kernel: &Kernel<Args>, grid: Grid, args: &Args) -> Result<()> {
        // SAFETY: whoever made `self` vouches for the operands, and each step sizes its own grid.
        unsafe { self.stream.launch(kernel, self.dtype, &grid, args) }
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
