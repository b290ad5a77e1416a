//! All that a plan depends on, apart from the device.

use crate::{DType, DeviceInfo, Error, LaunchOptions, Norm, Result, Schedule};
use gpu_kernels::row::{Framing, Shape};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Forward(Norm),
    Backward(Norm),
    Loss { gradient: bool },
    LossBackward { may_skip: bool },
}

#[derive(Clone, Copy)]
pub struct Problem {
    pub task: Task,
    pub dtype: DType,
    pub shape: Shape,
    pub framing: Framing,
    /// Rows this far apart have the same alignment. It matters to kernels that keep their spans.
    pub period: u32,
    /// The 16-byte slots of shared memory that a span takes: in each stage, and for the weight
    /// and bias if they are kept.
    pub staged_slots: u32,
    pub kept_slots: u32,
    /// Whether a backward has a dweight or a dbias.
    pub has_sums: bool,
    pub fp8: bool,
    pub transposed: bool,
    /// The schedule that was asked for or is needed, else `Auto`.
    pub schedule: Schedule,
    pub batch_invariant: bool,
    pub sm_margin: u32,
}

impl Problem {
    /// A problem with one aligned input.
    pub fn new(task: Task, dtype: DType, shape: Shape, options: &LaunchOptions) -> Self {
        Self {
            task,
            dtype,
            shape,
            framing: Framing::Aligned,
            period: 1,
            staged_slots: 1,
            kept_slots: 0,
            has_sums: false,
            fp8: false,
            transposed: false,
            schedule: Schedule::Auto,
            batch_invariant: options.batch_invariant,
            sm_margin: options.sm_margin,
        }
    }

    /// The columns in a span.
    pub fn lanes(&self) -> u32 {
        16 / self.dtype.size() as u32
    }

    /// The most spans that a row can have.
    pub fn spans(&self) -> u32 {
        let shift = if self.framing == Framing::Shifted {
            self.lanes() - 1
        } else {
            0
        };
        (self.shape.columns + shift).div_ceil(self.lanes())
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

/// The key of the tuning cache.
impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            task,
            dtype,
            shape,
            framing,
            period,
            schedule,
            ..
        } = self;
        let Self {
            staged_slots,
            kept_slots,
            has_sums,
            fp8,
            transposed,
            batch_invariant,
            sm_margin,
            ..
        } = self;
        write!(
            formatter,
            "{task:?} {dtype} {}x{} {framing:?}/{period} {schedule:?} \
             slots={staged_slots},{kept_slots} sums={has_sums} fp8={fp8} transposed={transposed} \
             invariant={batch_invariant} margin={sm_margin}",
            shape.rows, shape.columns,
        )
    }
}
