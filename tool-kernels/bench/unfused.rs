//! The unfused baseline: kernels that each do one step, from device memory to device memory, as a
//! framework runs them in eager mode. Accesses are coalesced, and several are in flight at once.

use super::view::{Table, block_reduce, thread_in_grid};
use core::f32::consts::{LN_2, LOG2_E};
use rowfuse_device::{math, thread};
use rowfuse_rows::{Float, entries};

/// The elements that a thread reads before it uses the first.
pub const BATCH: u32 = 8;
type Batch = [u32; BATCH as usize];

/// What [`MAP`] makes of the elements `a`, `b` and `c`, and the constant `k`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum Formula {
    /// `a`, in the type of the output.
    Convert,
    /// `a * a`
    Square,
    /// `a * b`
    Multiply,
    /// `a + k * b`
    Add,
    /// `1 / sqrt(a + k)`
    InverseRoot,
    /// `k * a * b^3`
    InverseRootGradient,
    /// `a - b - ln(c)`
    LogSoftmax,
    /// `a - exp(b) * c`
    LogSoftmaxGradient,
}

/// An elementwise step. A block takes `BATCH` elements of one row for each of its threads.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct MapArgs {
    /// `a`, `b` and `c`. An empty table reads as zeros.
    pub inputs: [Table; 3],
    pub out: Table,
    pub formula: Formula,
    pub constant: f32,
}

fn map<T: Float>(args: &MapArgs) {
    let first = thread_place(args.out.columns, BATCH * thread::block_dim_x());
    let step = (0, thread::block_dim_x());
    let bits: [Batch; 3] = args.inputs.map(|input| input.read(first, step));
    let (k, mut results) = (args.constant, Batch::default());
    for (index, result) in results.iter_mut().enumerate() {
        let [a, b, c] = [0, 1, 2].map(|input| args.inputs[input].decode::<T>(bits[input][index]));
        *result = args.out.encode::<T>(match args.formula {
            Formula::Convert => a,
            Formula::Square => a * a,
            Formula::Multiply => a * b,
            Formula::Add => a + k * b,
            Formula::InverseRoot => math::rsqrt(a + k),
            Formula::InverseRootGradient => k * a * b * b * b,
            Formula::LogSoftmax => a - b - LN_2 * math::log2(c),
            Formula::LogSoftmaxGradient => a - exp(b) * c,
        });
    }
    args.out.write(first, step, results);
}

/// What [`REDUCE_ROWS`] makes of a row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum Fold {
    Sum,
    Max,
    /// The sum of `exp(element - shift)`.
    SumOfExp,
}

/// One value from each row, times `scale`. A block takes one row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct ReduceArgs {
    pub input: Table,
    pub shift: Table,
    pub out: Table,
    pub fold: Fold,
    pub scale: f32,
}

fn reduce_rows<T: Float>(args: &ReduceArgs) {
    let (row, threads) = (thread::block_idx_x(), thread::block_dim_x());
    let is_max = args.fold == Fold::Max;
    let neutral = if is_max { f32::NEG_INFINITY } else { 0.0 };
    let combine = |a: f32, b: f32| if is_max { a.max(b) } else { a + b };
    let shift = args.shift.get::<T>((row, 0));

    let (mut total, mut first) = (neutral, thread::thread_idx_x());
    while first < args.input.columns {
        let batch: Batch = args.input.read((row, first), (0, threads));
        for (step, bits) in (0..).zip(&batch) {
            let value = args.input.decode::<T>(*bits);
            let term = match args.fold {
                _ if first + step * threads >= args.input.columns => neutral,
                Fold::SumOfExp => exp(value - shift),
                Fold::Sum | Fold::Max => value,
            };
            total = combine(total, term);
        }
        first += BATCH * threads;
    }
    let total = block_reduce(total, neutral, combine);
    if thread::thread_idx_x() == 0 {
        args.out.set::<T>((row, 0), args.scale * total);
    }
}

/// Row `i` of `out` is the sum of group `i` of the input's rows. A thread makes one element.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct ColumnSumArgs {
    pub input: Table,
    pub out: Table,
    /// A group has this many times `BATCH` rows.
    pub batches: u32,
}

fn sum_columns<T: Float>(args: &ColumnSumArgs) {
    let (group, column) = thread_place(args.out.columns, thread::block_dim_x());
    let mut total = 0.0;
    for index in group * args.batches..(group + 1) * args.batches {
        let batch: Batch = args.input.read((index * BATCH, column), (1, 0));
        for bits in &batch {
            total += args.input.decode::<T>(*bits);
        }
    }
    args.out.set::<T>((group, column), total);
}

/// The negative log-likelihood of each row, and the gradient of their mean. A thread takes one row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct LikelihoodArgs {
    pub log_probabilities: Table,
    /// The low words of the class indices.
    pub targets: Table,
    pub losses: Table,
    /// Starts as zeros.
    pub gradient: Table,
}

fn likelihood<T: Float>(args: &LikelihoodArgs) {
    let row = thread_in_grid();
    let target = args.targets.bits((row, 0));
    let loss = -args.log_probabilities.get::<T>((row, target));
    args.losses.set::<T>((row, 0), loss);
    let share = math::reciprocal(args.gradient.rows as f32);
    args.gradient.set::<T>((row, target), -share);
}

/// The row of this thread and its first column, where each block takes `width` columns.
fn thread_place(columns: u32, width: u32) -> (u32, u32) {
    let blocks_per_row = columns.div_ceil(width.max(1)).max(1);
    let block = thread::block_idx_x();
    (
        block / blocks_per_row,
        block % blocks_per_row * width + thread::thread_idx_x(),
    )
}

fn exp(value: f32) -> f32 {
    math::exp2(value * LOG2_E)
}

entries! {
    pub static MAP: MapArgs = map::<T> => {
        bench_unfused_map: [F32, F16, Bf16];
    }
    pub static REDUCE_ROWS: ReduceArgs = reduce_rows::<T> => {
        bench_unfused_reduce_rows: [F32, F16, Bf16];
    }
    pub static SUM_COLUMNS: ColumnSumArgs = sum_columns::<T> => {
        bench_unfused_sum_columns: [F32, F16, Bf16];
    }
    pub static LIKELIHOOD: LikelihoodArgs = likelihood::<T> => {
        bench_unfused_likelihood: [F32, F16, Bf16];
    }
}
