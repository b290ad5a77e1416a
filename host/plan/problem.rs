//! All that a plan depends on, apart from the device.

use crate::{DType, DeviceInfo, Error, LaunchOptions, Norm, Result, Schedule};
use gpu_kernels::row::{FRINGE_THREADS, Framing, LINE_BYTES, Shape, Slabs};
use std::fmt;

/// As many as fit in a multiprocessor at 128 registers each.
pub const MAX_BLOCK_THREADS: u32 = 512;

/// As many as fit at the 168 registers of a backward that has many options, or many spans a thread.
pub const ROOMY_BLOCK_THREADS: u32 = 384;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Forward(Norm),
    Backward(Norm),
    Loss { gradient: bool },
    LossBackward { may_skip: bool },
}

/// Work that a second kernel can do: a backward's dweight and dbias, or a transposed copy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SideWork {
    None,
    /// The main kernel can do it too, under a plan that suits.
    Fusable,
    Separate,
}

impl SideWork {
    pub fn new(wanted: bool, fusable: bool) -> Self {
        match (wanted, fusable) {
            (false, _) => Self::None,
            (true, true) => Self::Fusable,
            (true, false) => Self::Separate,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Problem {
    pub task: Task,
    pub dtype: DType,
    pub shape: Shape,
    pub framing: Framing,
    /// Rows this far apart have the same alignment. It matters to kernels that keep their spans.
    pub period: u32,
    /// As `Layout::in_step`, for spans that are cut to suit their own row.
    pub in_step: bool,
    /// Of the input, in elements. Only a gather has one other than 1.
    pub column_stride: i64,
    /// The 16-byte slots of shared memory that a span takes: in each stage, and for the weight
    /// and bias if they are kept.
    pub staged_slots: u32,
    pub kept_slots: u32,
    /// The most threads in a block that keeps sums down the columns.
    pub block_limit: u32,
    /// The most spans of a thread that keeps such sums. It follows from the other fields.
    pub most_steps: u32,
    /// Whether it computes more than a plain RMSNorm or loss: for an FP8 output, a mean, or the
    /// options of a backward or a loss.
    pub is_heavy: bool,
    pub side_work: SideWork,
    /// How many of dweight and dbias a backward has.
    pub column_sums: u32,
    /// The schedule that was asked for or is needed, else `Auto`.
    pub schedule: Schedule,
    pub batch_invariant: bool,
    pub sm_margin: u32,
}

impl Problem {
    /// A problem with one aligned input.
    #[inline]
    pub fn new(task: Task, dtype: DType, shape: Shape, options: &LaunchOptions) -> Self {
        Self {
            task,
            dtype,
            shape,
            framing: Framing::Aligned,
            period: 1,
            in_step: false,
            column_stride: 1,
            staged_slots: 1,
            kept_slots: 0,
            block_limit: MAX_BLOCK_THREADS,
            most_steps: 2,
            is_heavy: false,
            side_work: SideWork::None,
            column_sums: 0,
            schedule: Schedule::Auto,
            batch_invariant: options.batch_invariant,
            sm_margin: options.sm_margin,
        }
    }

    /// The columns in a span.
    pub fn lanes(&self) -> u32 {
        16 / self.dtype.size() as u32
    }

    /// The whole spans that a row has room for, and at least 1. A shifted row leaves one spare.
    pub fn spans(&self) -> u32 {
        (self.shape.columns / self.lanes()).max(1)
    }

    /// Rows this far apart start at the same place between two multiples of `boundary`.
    pub fn period_at(&self, boundary: u32) -> u32 {
        match self.framing {
            Framing::Shifted => self.period * boundary / 16,
            // It takes the rows to have no gaps, which can only cost speed.
            Framing::Aligned if self.spans() % 2 == 1 => boundary / 16,
            _ => 1,
        }
    }

    /// An RMSNorm with no residual or FP8.
    pub fn is_plain_forward(&self) -> bool {
        matches!(self.task, Task::Forward(_)) && !self.is_heavy && self.staged_slots == 1
    }

    /// The fewest threads that a team can have.
    pub fn least_threads(&self) -> u32 {
        match self.framing {
            // An invariant sum must not depend on where its row lies.
            Framing::Aligned if !self.batch_invariant => 1,
            _ => FRINGE_THREADS,
        }
    }

    /// Whether a thread has the same spans in every row, and so can keep the weight on chip.
    pub fn keeps_spans(&self, schedule: Schedule) -> bool {
        match self.task {
            Task::Forward(_) => schedule == Schedule::Persistent,
            Task::Backward(_) => true,
            Task::Loss { .. } | Task::LossBackward { .. } => false,
        }
    }

    /// The spans to size a team for. A wide row gets spare ones, so that it can start on a line.
    pub fn roomy_spans(&self, schedule: Schedule) -> u32 {
        let is_wide = self.spans() >= 1024;
        let wants_line = self.framing == Framing::Shifted && is_wide && !self.keeps_spans(schedule);
        self.spans() + u32::from(wants_line) * (LINE_BYTES / 16 - 1)
    }

    pub fn check_margin(&self, device: &DeviceInfo) -> Result<()> {
        if self.sm_margin < device.multiprocessors {
            return Ok(());
        }
        let reason = format!(
            "it leaves none of the {} multiprocessors",
            device.multiprocessors
        );
        Err(Error::invalid("sm_margin", reason))
    }
}

/// The key of the tuning cache. It holds the last fields only where they are not the usual.
impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            task,
            dtype,
            shape:
                Shape {
                    rows,
                    columns,
                    slabs,
                },
            framing,
            period,
            in_step: _,
            column_stride,
            staged_slots,
            kept_slots,
            block_limit,
            most_steps: _,
            is_heavy,
            side_work,
            column_sums: _,
            schedule,
            batch_invariant,
            sm_margin,
        } = *self;
        write!(
            formatter,
            "{task:?} {dtype} {rows}x{columns} {framing:?}/{period} {schedule:?} \
             slots={staged_slots},{kept_slots} heavy={is_heavy} side={side_work:?} \
             invariant={batch_invariant} margin={sm_margin}",
        )?;
        if column_stride != 1 {
            write!(formatter, " column_stride={column_stride}")?;
        }
        if slabs != Slabs::ONE {
            write!(formatter, " slab_rows={}", slabs.rows())?;
        }
        if block_limit != MAX_BLOCK_THREADS {
            write!(formatter, " block_limit={block_limit}")?;
        }
        Ok(())
    }
}
