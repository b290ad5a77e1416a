//! What the planner knows of a kernel.

/// The default suits a kernel that reads each row, reduces it and writes it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Profile {
    pub work: Work,
    pub keeps_spans: Keeps,
    /// Those of a thread, in the entries that matter.
    pub registers: u32,
    /// The values for each row that it stashes.
    pub staged_scalars: u32,
    pub side_work: SideWork,
    /// Whether it has the gather schedule.
    pub can_gather: bool,
    /// Whether it reads each span only once.
    pub is_single_pass: bool,
    /// Whether it gains from [`Team::look_ahead`](rowfuse_rows::Team::look_ahead), if it calls that.
    pub looks_ahead: bool,
    /// Whether it often finds that it has nothing to do. It then gets few blocks, but the same teams.
    pub is_often_idle: bool,
    /// Whether it has entries that keep a single turn's spans in registers. They take a plan with no stages,
    /// which is persistent if only that schedule keeps its spans.
    pub holds_in_registers: bool,
    /// Whether the tiled one has an entry for narrow rows, which takes spans one at a time.
    pub has_narrow_entry: bool,
    /// Whether it is far faster with exactly two spans a thread, as for a [`Pairing`](rowfuse_rows::Pairing).
    pub pairs_spans: bool,
    /// Whether the tiled schedule has entries that take 2, 3 and 4 spans at a time.
    pub batches: [bool; 3],
}

/// What a kernel computes for each byte. The more that is, the more spans a thread should have.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Work {
    /// No sum along the row.
    Elementwise,
    /// One sum, and a product or two.
    Light,
    Heavy,
    /// An exponential for each element.
    Exponential,
}

/// When a thread has the same spans in every row, and so keeps its vectors on chip.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keeps {
    Never,
    WhenPersistent,
    Always,
}

/// Work that a second kernel can do, or under a plan that suits, the main one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum SideWork {
    None,
    /// A transposed copy of the output.
    Transpose {
        is_fusable: bool,
    },
    /// `count` sums down the columns. `threads` is how many fit on a multiprocessor if each keeps
    /// those of 2, 3 or 4 spans, and 0 where no entry does. With a `count` of 0, those entries still
    /// run where a plan suits them.
    ColumnSums {
        count: u32,
        threads: [u32; 3],
    },
}

impl Default for Profile {
    #[inline]
    fn default() -> Self {
        Self {
            work: Work::Heavy,
            keeps_spans: Keeps::Never,
            registers: 64,
            staged_scalars: 0,
            side_work: SideWork::None,
            can_gather: false,
            is_single_pass: false,
            looks_ahead: true,
            is_often_idle: false,
            holds_in_registers: false,
            has_narrow_entry: false,
            pairs_spans: false,
            batches: [false; 3],
        }
    }
}

impl Profile {
    /// The default, but for its work.
    pub fn of(work: Work) -> Self {
        Self {
            work,
            ..Self::default()
        }
    }

    /// The most spans at a time that an entry takes, for threads that have `steps`.
    pub(super) fn batch(&self, steps: u32) -> u32 {
        let suits = |&batch: &u32| self.batches[batch as usize - 2] && steps.is_multiple_of(batch);
        (2..=4).rfind(suits).unwrap_or(1)
    }

    pub(super) fn column_sums(&self) -> u32 {
        match self.side_work {
            SideWork::ColumnSums { count, .. } => count,
            _ => 0,
        }
    }

    /// The threads that fit if each keeps the sums of `steps` spans.
    pub(super) fn summing_threads(&self, steps: u32) -> u32 {
        match (self.side_work, steps) {
            (SideWork::ColumnSums { threads, .. }, 2..=4) => threads[steps as usize - 2],
            _ => 0,
        }
    }

    pub(super) fn can_transpose(&self) -> bool {
        self.side_work == SideWork::Transpose { is_fusable: true }
    }
}

/// The threads that a multiprocessor has registers for. Each of its four schedulers has a quarter of
/// them, for whole warps.
pub fn resident_threads(registers: u32) -> u32 {
    4 * 32 * (16384 / (32 * registers))
}
