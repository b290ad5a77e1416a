//! All that a plan depends on, apart from the device.

use crate::{DType, DeviceInfo, Error, LaunchOptions, Norm, Result, Schedule};
use gpu_kernels::row::{Framing, LINE_BYTES, Shape, Slabs};
use std::fmt;

/// As many as fit in a multiprocessor at 128 registers each.
pub const MAX_BLOCK_THREADS: u32 = 512;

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
    /// Of the input, in elements. Only a gather has one other than 1.
    pub column_stride: i64,
    /// The 16-byte slots of shared memory that a span takes: in each stage, and for the weight
    /// and bias if they are kept.
    pub staged_slots: u32,
    pub kept_slots: u32,
    /// The most threads in a block that keeps sums down the columns.
    pub block_limit: u32,
    /// Whether it computes more than a plain RMSNorm or loss: for an FP8 output, a mean, or the
    /// options of a backward or a loss.
    pub is_heavy: bool,
    pub side_work: SideWork,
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
            column_stride: 1,
            staged_slots: 1,
            kept_slots: 0,
            block_limit: MAX_BLOCK_THREADS,
            is_heavy: false,
            side_work: SideWork::None,
            schedule: Schedule::Auto,
            batch_invariant: options.batch_invariant,
            sm_margin: options.sm_margin,
        }
    }

    /// The columns in a span.
    pub fn lanes(&self) -> u32 {
        16 / self.dtype.size() as u32
    }

    /// The most spans that a row can have, if shifted ones start at a multiple of `boundary` bytes.
    pub fn spans(&self, boundary: u32) -> u32 {
        let shift = if self.framing == Framing::Shifted {
            boundary / self.dtype.size() as u32 - 1
        } else {
            0
        };
        (self.shape.columns + shift).div_ceil(self.lanes())
    }

    /// Whether a thread has the same spans in every row, and so can keep the weight on chip.
    pub fn keeps_spans(&self, schedule: Schedule) -> bool {
        match self.task {
            Task::Forward(_) => schedule == Schedule::Persistent,
            Task::Backward(_) => true,
            Task::Loss { .. } | Task::LossBackward { .. } => false,
        }
    }

    /// Where shifted spans start. Whole lines are best for the memory system, but they lengthen a
    /// narrow row too much, and few rows would have the same alignment.
    pub fn boundary(&self, schedule: Schedule) -> u32 {
        if self.keeps_spans(schedule) || self.shape.columns < 128 * self.lanes() {
            16
        } else {
            LINE_BYTES
        }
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

/// The key of the tuning cache. It holds every field, but the last ones only where they are not the
/// usual, which keeps the keys of stored caches valid.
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
            column_stride,
            staged_slots,
            kept_slots,
            block_limit,
            is_heavy,
            side_work,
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
