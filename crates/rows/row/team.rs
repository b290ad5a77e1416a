//! The threads that share a row: part of a warp, a warp, a block, or a cluster of blocks.

use super::{
    Framing, Line, Row, Sections, Span, Spans, Tiling, TilingPlan,
    span::Fit,
    tiling::{SLOT_BYTES, SLOT_STEP},
};
use crate::{
    element::Float,
    reduce::{self, Combine, Reducer, thread_in_block},
};
use core::{cell::Cell, mem};
use rowfuse_device::{WARP_SIZE, cluster, copy, grid, shared, thread};

/// One thread's view of its team. Every thread of the grid makes one, once, and calls its methods
/// in the same order.
pub struct Team {
    pub(super) tiling: Tiling,
    reducer: Reducer,
    pub(super) sections: Option<Sections>,
    is_reversed: bool,
    /// The slots of a thread that are in use: in each stage, and after the stages.
    staged: Cell<u32>,
    kept: Cell<u32>,
}

impl Team {
    pub fn new(tiling: Tiling) -> Self {
        // SAFETY: whoever made the tiling vouches for the grid, and nothing can have changed it.
        unsafe { thread::assume_block_dim_x(tiling.plan.threads) };
        grid::launch_dependents();
        // SAFETY: as above, and a plan's shared memory starts with this scratch.
        let mut reducer = unsafe { Reducer::new(tiling.plan.cluster) };
        reducer.is_hurried =
            tiling.unrolling.spans && tiling.unrolling.rows && !tiling.plan.on_chip;
        Self {
            tiling,
            reducer,
            sections: None,
            is_reversed: false,
            staged: Cell::new(0),
            kept: Cell::new(0),
        }
    }

    /// One that starts with the rows that a forward read last, which may still be in L2. That takes an
    /// entry for one turn, and a body that does not [look ahead](Self::look_ahead).
    pub fn last_rows_first(tiling: Tiling) -> Self {
        Self {
            is_reversed: tiling.unrolling.rows,
            ..Self::new(tiling)
        }
    }

    /// Waits for the previous kernel; device memory is off limits before this. A block that has
    /// started early first gets to `prefetch` the rows that it will begin with.
    pub fn start(&self, prefetch: impl Fn(Row)) {
        if cluster::index() < self.tiling.plan.early_clusters {
            let turns = if self.tiling.unrolling.rows {
                1
            } else {
                self.tiling.plan.early_turns.into()
            };
            (0..turns).for_each(|turn| prefetch(self.row(turn)));
            self.reducer.wait_for_cluster();
        }
        grid::wait_for_producers();
    }

    /// In a grid of one turn, passes to `prefetch` the row of a team that is about to start, if the
    /// plan expects a gain from that.
    pub fn look_ahead(&self, prefetch: impl Fn(Row)) {
        let plan = &self.tiling.plan;
        if plan.rows_ahead > 0 && cluster::index() >= plan.early_clusters {
            prefetch(plan.shape.row(self.row(0).index + plan.rows_ahead));
        }
    }

    /// Visits the team's rows in turn. Each is passed to `fetch` `stages - 1` turns ahead, and is
    /// visited once the copies that `fetch` started have arrived.
    #[inline(always)]
    pub fn for_each_row(&self, fetch: impl Fn(Row), mut visit: impl FnMut(Row)) {
        self.for_each_row_with(
            fetch,
            |_| (),
            #[inline(always)]
            |row, ()| visit(row),
        );
    }

    /// The same, each with the `scalars` that belong to it. They are loaded a turn ahead, so that
    /// no turn waits for them.
    #[inline(always)]
    pub fn for_each_row_with<S>(
        &self,
        fetch: impl Fn(Row),
        scalars: impl Fn(Row) -> S,
        mut visit: impl FnMut(Row, S),
    ) {
        let TilingPlan { stages, shape, .. } = self.tiling.plan;
        let stage_bytes = self.tiling.plan.stage_slots * SLOT_STEP;
        let next_stage = |offset: u32| {
            if offset < (stages - 1) * stage_bytes {
                offset + stage_bytes
            } else {
                0
            }
        };
        let (mut turn, mut stage, mut fetched, mut fetch_stage) = (0, 0, 0, 0);
        let mut upcoming = scalars(self.row(0));
        loop {
            while fetched < turn + stages {
                fetch(Row {
                    stage_offset: fetch_stage,
                    ..self.row(fetched)
                });
                copy::commit();
                (fetched, fetch_stage) = (fetched + 1, next_stage(fetch_stage));
            }
            if self.tiling.plan.on_chip {
                copy::wait(stages - 1);
            }
            let due = mem::replace(&mut upcoming, scalars(self.row(turn + 1)));
            visit(
                Row {
                    stage_offset: stage,
                    ..self.row(turn)
                },
                due,
            );

            (turn, stage) = (turn + 1, next_stage(stage));
            if self.tiling.unrolling.rows || self.row_index(turn, 0) >= shape.rows {
                break;
            }
        }
    }

    /// The row of the team's turn number `turn`.
    pub fn row(&self, turn: u32) -> Row {
        let index = self.row_index(turn, thread::thread_idx_y());
        let row = self.tiling.plan.shape.row(index);
        let exists = row.exists && (turn == 0 || !self.tiling.unrolling.rows);
        Row {
            exists,
            is_first: turn == 0,
            ..row
        }
    }

    /// The first row of the block's first team.
    pub fn first_row_of_block(&self) -> Row {
        self.tiling.plan.shape.row(self.row_index(0, 0))
    }

    /// This thread's spans, cut so that they are aligned in `leader`.
    pub fn spans<T: Float>(&self, leader: Line) -> Spans<T> {
        let (plan, lanes) = (&self.tiling.plan, T::LANES as u32);
        let (columns, address) = (
            self.tiling.domain().columns_of::<T>(),
            leader.address as u32,
        );
        let whole_spans = columns / lanes * lanes;
        let (head_bytes, width) = match plan.framing {
            Framing::Aligned => (0, columns),
            Framing::Fixed => (0, whole_spans),
            Framing::Shifted => (
                SLOT_BYTES - address % SLOT_BYTES,
                whole_spans.saturating_sub(lanes),
            ),
        };
        let left = head_bytes / T::BYTES as u32;
        // The order of an aligned row's sums must not depend on where its matrix was allocated.
        let start = match plan.framing {
            Framing::Aligned => leader.offset,
            _ => address.wrapping_add(head_bytes),
        };
        let idle = (start & (plan.boundary - 1)) / SLOT_BYTES;
        let place = cluster::rank() * plan.steps * thread::block_dim_x() + thread::thread_idx_x();
        let column = (left + place * lanes) as i32 - (idle * lanes) as i32;
        let fit = match plan.framing {
            Framing::Aligned => Fit::Aligned,
            _ => self.tiling.unrolling.fit,
        };
        Spans {
            first: Span {
                left,
                fit,
                ..Span::packed(column, width)
            },
            column_step: (thread::block_dim_x() * lanes) as i32,
            steps: plan.steps,
            batch: self.tiling.unrolling.batch,
            is_unrolled: self.tiling.unrolling.spans,
            columns,
            place,
        }
    }

    /// Combines `term` of every span of the row, and gives every thread the same result.
    #[inline(always)]
    pub fn reduce<T: Float, R: Combine>(&self, spans: Spans<T>, term: impl Fn(Span<T>) -> R) -> R {
        self.combine(spans.fold(R::IDENTITY, |own, span| own.combine(term(span))))
    }

    /// Combines one value from each thread of the team.
    pub fn combine<R: Combine>(&self, value: R) -> R {
        self.reducer.over_team(value)
    }

    /// Combines one value from each thread of the block, whatever its team.
    pub fn combine_over_block<R: Combine>(&self, value: R) -> R {
        // SAFETY: a plan's shared memory starts with this scratch.
        unsafe { reduce::over_block_unchecked(value) }
    }

    /// A sum over the row, divided by its width.
    pub fn mean(&self, sum: f32) -> f32 {
        sum * self.tiling.plan.inverse_columns
    }

    /// Whether the whole grid starts early, so that its time is that of one row's path.
    pub fn is_latency_bound(&self) -> bool {
        self.tiling.plan.clusters <= self.tiling.plan.early_clusters
    }

    /// True for one thread of the team.
    pub fn is_leader(&self) -> bool {
        thread::thread_idx_x() == 0 && cluster::rank() == 0
    }

    /// Gives this thread `slots` more in each stage, and returns the address of the very first.
    pub(super) fn allocate_staged(&self, slots: u32) -> u32 {
        let taken = self.staged.replace(self.staged.get() + slots);
        check_room(taken + slots, self.tiling.plan.stage_slots);
        self.own_slot(taken)
    }

    /// The same for slots that serve all stages.
    pub(super) fn allocate_kept(&self, slots: u32) -> u32 {
        let taken = self.kept.replace(self.kept.get() + slots);
        let first = self.tiling.plan.stages * self.tiling.plan.stage_slots + taken;
        check_room(first + slots, self.tiling.plan.slots);
        self.own_slot(first)
    }

    fn own_slot(&self, index: u32) -> u32 {
        self.slots_of_block()
            + slots_offset(thread_in_block(), self.tiling.plan.slots)
            + index * SLOT_STEP
    }

    pub(super) fn slots_of_block(&self) -> u32 {
        shared::base()
            + self
                .tiling
                .plan
                .scratch_bytes([thread::block_dim_x(), thread::block_dim_y()])
    }

    fn row_index(&self, turn: u32, team: u32) -> u32 {
        let (teams, clusters) = (thread::block_dim_y(), self.tiling.plan.clusters);
        if let Some(sections) = self.sections {
            return sections.row_of_turn(turn, team);
        }
        let cluster = match self.is_reversed {
            true => clusters - 1 - cluster::index(),
            false => cluster::index(),
        };
        let first = match self.tiling.plan.interleaved {
            true => team * clusters + cluster,
            false => cluster * teams + team,
        };
        first + turn * clusters * teams
    }
}

/// Whoever makes a tiling vouches for this, so only the simulator spends time on it.
fn check_room(needed: u32, slots: u32) {
    if cfg!(not(target_arch = "nvptx64")) {
        assert!(
            needed <= slots,
            "the stashes need {needed} slots, and the plan has {slots}"
        );
    }
}

/// Where a thread's slots begin among those of the block, if each thread has `slots`.
pub(super) fn slots_offset(thread_in_block: u32, slots: u32) -> u32 {
    thread_in_block / WARP_SIZE * slots * SLOT_STEP + thread_in_block % WARP_SIZE * SLOT_BYTES
}
