//! Asks tables of entries what they can do for a problem, so that no profile repeats them by hand.

use crate::{Problem, Views, plan::resident_threads};
use rowfuse_device::WARP_SIZE;
use rowfuse_rows::{Entries, Entry, FRINGE_THREADS, Framing, RowForm, Slabs, Tiling, TilingPlan};
use rowfuse_runtime::Architecture;

/// Each question takes a table, and a way to make its arguments around a trial tiling.
#[non_exhaustive]
pub struct Survey<'a> {
    pub problem: &'a Problem,
    pub views: Views,
    architecture: Architecture,
}

impl<'a> Survey<'a> {
    pub(crate) fn new(problem: &'a Problem, architecture: Architecture) -> Self {
        Self {
            problem,
            views: Views::new(problem),
            architecture,
        }
    }

    /// What the entry for one turn and one step takes for granted, if there is such an entry.
    pub fn form_for_one_turn<A: Copy>(
        &self,
        table: &Entries<A>,
        args: impl Fn(Tiling) -> A,
    ) -> Option<RowForm> {
        let plan = TilingPlan {
            threads: FRINGE_THREADS,
            ..self.trial(1)
        };
        let (entry, args) = self.select(table, plan, args)?;
        entry.row_form(args)
    }

    /// Whether entries keep a thread's one or two spans in registers.
    pub fn holds_in_registers<A: Copy>(
        &self,
        table: &Entries<A>,
        args: impl Fn(Tiling) -> A,
    ) -> bool {
        // The answer depends on the rows' alignment, and an invariant plan must not.
        !self.problem.batch_invariant
            && [1, 2].into_iter().all(|steps| {
                let plan = TilingPlan {
                    on_chip: false,
                    ..self.trial(steps)
                };
                let form = self
                    .select(table, plan, &args)
                    .and_then(|(entry, args)| entry.row_form(args));
                form.is_some_and(RowForm::is_in_registers)
            })
    }

    /// Whether an entry for one turn takes so many spans at a time.
    pub fn has_batch<A: Copy>(
        &self,
        table: &Entries<A>,
        batch: u32,
        args: impl Fn(Tiling) -> A,
    ) -> bool {
        let form = self
            .select(table, self.trial(batch), args)
            .and_then(|(entry, args)| entry.row_form(args));
        form.is_some_and(|form| form.spans_at_a_time() == batch)
    }

    /// The threads that fit on a multiprocessor with `steps` spans each, or 0 if no entry takes that
    /// many. It holds however the rows turn out to be shared.
    pub fn threads_with_steps<A: Copy>(
        &self,
        table: &Entries<A>,
        steps: u32,
        args: impl Fn(Tiling) -> A,
    ) -> u32 {
        let mut plan = TilingPlan {
            in_step: false,
            one_turn: false,
            ..self.trial(steps)
        };
        if self.problem.batch_invariant {
            // A plan that depended on the layout would depend on where a row lies.
            (plan.framing, plan.shape.slabs) = (Framing::Fixed, Slabs::of(1));
        }
        let entry = self.select(table, plan, args);
        let registers =
            entry.and_then(|(it, _)| self.architecture.registers_of(it.kernel.module()));
        registers.map_or(0, resident_threads)
    }

    fn select<A: Copy>(
        &self,
        table: &Entries<A>,
        plan: TilingPlan,
        args: impl Fn(Tiling) -> A,
    ) -> Option<(&'static Entry<A>, A)> {
        let precision = self.views.precision();
        // SAFETY: these arguments are only compared, and reach no kernel.
        let args = args(unsafe { Tiling::new(plan, precision) });
        Some((table.select(precision, &args)?, args))
    }

    fn trial(&self, steps: u32) -> TilingPlan {
        TilingPlan {
            shape: self.problem.shape,
            inverse_columns: 0.0,
            threads: WARP_SIZE,
            cluster: 1,
            clusters: 1,
            steps,
            boundary: 16,
            slots: 0,
            stage_slots: 0,
            stages: 1,
            early_clusters: 0,
            early_turns: 1,
            rows_ahead: 0,
            one_turn: true,
            on_chip: true,
            interleaved: false,
            framing: self.problem.framing,
            in_step: self.problem.in_step,
        }
    }
}
