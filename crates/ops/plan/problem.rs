//! All that a plan depends on, apart from the device.

use super::{Keeps, Profile, Work};
use crate::{LaunchOptions, Schedule, checks, operands::format};
use rowfuse_rows::{FRINGE_THREADS, Framing, LINE_BYTES, Shape, Slabs};
use rowfuse_runtime::{DType, DeviceInfo, Error, Matrix, Result};
use std::fmt;

/// As many as fit in a multiprocessor at 128 registers each.
pub const MAX_BLOCK_THREADS: u32 = 512;

/// A call without its addresses. It follows from the declaration, and the operation may add to it.
#[derive(Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Problem {
    pub dtype: DType,
    pub shape: Shape,
    pub framing: Framing,
    /// Rows this far apart have the same alignment. It matters to kernels that keep their spans.
    pub period: u32,
    /// As `TilingPlan::in_step`, for spans that are cut to suit their own row.
    pub in_step: bool,
    /// Of the input, in elements. Only a gather has one other than 1.
    pub column_stride: i64,
    /// The 16-byte slots of shared memory that a span takes: in each stage, and for the vectors
    /// if they are kept.
    pub staged_slots: u32,
    pub kept_slots: u32,
    /// Further slots in each stage, for inputs that many rows share and so come from the cache.
    pub cached_slots: u32,
    /// The sets of rows that are summed down the columns apart. See [`Self::sum_in_sections`].
    pub(crate) sections: u32,
    /// See [`Self::fix_columns`]. It is 0 without that.
    pub(crate) neighbours: u32,
    /// Three bits for the format of each matrix and vector.
    pub(crate) formats: u64,
    pub(crate) settings: u64,
    /// The schedule that was asked for or is needed, else `Auto`.
    pub schedule: Schedule,
    pub batch_invariant: bool,
    pub sm_margin: u32,
    pub(crate) name: &'static str,
    /// It follows from the other fields, and is filled in only to work out a plan.
    pub(crate) profile: Profile,
}

impl Problem {
    /// An aligned problem with no operand yet.
    #[inline]
    pub(crate) fn new(
        name: &'static str,
        dtype: DType,
        shape: Shape,
        options: &LaunchOptions,
    ) -> Self {
        Self {
            dtype,
            shape,
            framing: Framing::Aligned,
            period: 1,
            in_step: false,
            column_stride: 1,
            staged_slots: 0,
            kept_slots: 0,
            cached_slots: 0,
            sections: 1,
            neighbours: 0,
            formats: 0,
            settings: 0,
            schedule: Schedule::Auto,
            batch_invariant: options.batch_invariant,
            sm_margin: options.sm_margin,
            name,
            profile: Profile::default(),
        }
    }

    /// Tells calls apart by settings that may change the entry or the profile.
    #[inline]
    pub fn distinguish<const N: usize>(&mut self, settings: [bool; N]) {
        let append = |bits, setting| bits << 1 | u64::from(setting);
        self.settings = settings.into_iter().fold(self.settings, append);
    }

    /// Gives each thread the same columns in every row, counted from column 0, and each group of
    /// `neighbours` threads neighbouring spans. That is a power of two, up to a warp. Rows off their
    /// alignment are then moved element by element.
    pub fn fix_columns(&mut self, neighbours: u32) {
        self.neighbours = neighbours;
        if self.framing == Framing::Shifted {
            (self.framing, self.period, self.in_step) = (Framing::Fixed, 1, false);
        }
    }

    /// Takes the problem to have `slabs` slabs, each of `slab_rows` rows of `columns`. The operation
    /// makes its views to suit.
    pub fn reshape(
        &mut self,
        argument: &'static str,
        [slabs, slab_rows, columns]: [usize; 3],
    ) -> Result<()> {
        let rows = slabs.saturating_mul(slab_rows);
        checks::at_most_rows(argument, rows.max(slab_rows))?;
        self.shape = Shape::new(rows as u32, columns as u32);
        self.shape.slabs = Slabs::of(slab_rows as u32);
        self.fix_columns(1);
        if !self.shape.columns.is_multiple_of(self.lanes()) {
            (self.framing, self.in_step) = (Framing::Fixed, false);
        }
        Ok(())
    }

    /// Has the sums down the columns taken apart for `sections` sets of rows, which are equally many.
    pub fn sum_in_sections(&mut self, sections: u32) {
        self.sections = sections.max(1);
        self.fix_columns(1);
    }

    /// The slots that a span of such an operand fills.
    pub fn slots_for(&self, operand: Option<Matrix>) -> u32 {
        format(self.dtype, operand.map(|it| it.dtype)).slots()
    }

    /// The columns in a span.
    #[inline]
    pub fn lanes(&self) -> u32 {
        16 / self.dtype.size() as u32
    }

    /// The whole spans that a row has room for, and at least 1. A shifted row leaves one spare.
    pub fn spans(&self) -> u32 {
        (self.shape.columns / self.lanes()).max(1)
    }

    /// Rows this far apart start at the same place between two multiples of `boundary`.
    pub(super) fn period_at(&self, boundary: u32) -> u32 {
        match self.framing {
            _ if self.neighbours > 0 => 1,
            Framing::Shifted => self.period * boundary / 16,
            // It takes the rows to have no gaps, which can only cost speed.
            Framing::Aligned if self.spans() % 2 == 1 => boundary / 16,
            _ => 1,
        }
    }

    /// Whether it does light work on one input, and so is little more than a copy.
    pub(super) fn is_plain(&self) -> bool {
        self.profile.work == Work::Light && self.staged_slots == 1
    }

    /// The fewest threads that a team can have.
    pub(super) fn least_threads(&self) -> u32 {
        match self.framing {
            // An invariant sum must not depend on where its row lies.
            Framing::Aligned if !self.batch_invariant => self.neighbours.max(1),
            _ => self.neighbours.max(FRINGE_THREADS),
        }
    }

    /// Whether a thread has the same spans in every row, and so can keep the weight on chip.
    pub(super) fn keeps_spans(&self, schedule: Schedule) -> bool {
        match self.profile.keeps_spans {
            Keeps::Never => false,
            Keeps::WhenPersistent => schedule == Schedule::Persistent,
            Keeps::Always => true,
        }
    }

    /// The spans to size a team for. A wide row gets spare ones, so that it can start on a line.
    pub(super) fn roomy_spans(&self, schedule: Schedule) -> u32 {
        let is_wide = self.spans() >= 1024;
        let wants_line = self.framing == Framing::Shifted && is_wide && !self.keeps_spans(schedule);
        self.spans() + u32::from(wants_line) * (LINE_BYTES / 16 - 1)
    }

    pub(super) fn check_margin(&self, device: &DeviceInfo) -> Result<()> {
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
            dtype,
            shape:
                Shape {
                    rows,
                    columns,
                    slabs,
                },
            framing,
            period,
            in_step,
            column_stride,
            staged_slots: _,
            kept_slots: _,
            cached_slots: _,
            sections,
            neighbours: _,
            formats,
            settings,
            schedule,
            batch_invariant,
            sm_margin,
            name,
            profile: _,
        } = *self;
        write!(
            formatter,
            "{name} {dtype} {rows}x{columns} {framing:?}/{period} {schedule:?} \
             formats={formats:o} settings={settings:b} invariant={batch_invariant} margin={sm_margin}",
        )?;
        if column_stride != 1 {
            write!(formatter, " column_stride={column_stride}")?;
        }
        if slabs != Slabs::ONE {
            write!(formatter, " slab_rows={}", slabs.rows())?;
        }
        if sections != 1 {
            write!(formatter, " sections={sections}")?;
        }
        if in_step {
            write!(formatter, " in_step")?;
        }
        Ok(())
    }
}
