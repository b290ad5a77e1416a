//! What an entry takes for granted of its rows.

use super::{FRINGE_THREADS, Framing, NARROW_STEPS, Slabs, Tiling, span::Fit, tiling::Unrolling};
use crate::Specialiser;

/// Start from [`RowForm::ANY`], and narrow it with the methods of [`ForRows`].
#[derive(Clone, Copy)]
pub struct RowForm {
    on_chip: Option<bool>,
    /// Whether the framing is `Aligned`, or is not.
    aligned: Option<bool>,
    in_order: bool,
    one_slab: bool,
    one_stage: bool,
    one_block: bool,
    exact_steps: bool,
    batch: u8,
    one_turn: bool,
    fit: Fit,
}

impl RowForm {
    /// Takes nothing for granted.
    pub const ANY: Self = Self {
        on_chip: None,
        aligned: None,
        in_order: false,
        one_slab: false,
        one_stage: false,
        one_block: false,
        exact_steps: false,
        batch: 1,
        one_turn: false,
        fit: Fit::Unknown,
    };

    /// Whether it is [`ForRows::aligned`].
    pub fn is_aligned(self) -> bool {
        self.aligned == Some(true)
    }

    /// Whether it is [`ForRows::unaligned`].
    pub fn is_unaligned(self) -> bool {
        self.aligned == Some(false)
    }

    /// Its [`ForRows::batch`].
    pub fn spans_at_a_time(self) -> u32 {
        self.batch.into()
    }

    /// Whether it is [`ForRows::in_registers`].
    pub fn is_in_registers(self) -> bool {
        self.exact_steps && self.on_chip == Some(false)
    }

    /// Whether it is [`ForRows::narrow`].
    pub fn is_narrow(self) -> bool {
        self.fit == Fit::Matrices
    }
}

/// A form that includes a [`RowForm`], and so has its methods.
pub trait ForRows: Sized {
    fn rows(&mut self) -> &mut RowForm;

    /// Rows are kept in shared memory.
    fn on_chip(mut self) -> Self {
        self.rows().on_chip = Some(true);
        self
    }

    /// Each pass reads device memory. It goes after a method that implies `on_chip`.
    fn off_chip(mut self) -> Self {
        self.rows().on_chip = Some(false);
        self
    }

    /// On chip, with no check of alignment.
    fn aligned(mut self) -> Self {
        self.rows().aligned = Some(true);
        self.on_chip()
    }

    /// On chip, with any framing but `Aligned`.
    fn unaligned(mut self) -> Self {
        self.rows().aligned = Some(false);
        self.on_chip()
    }

    /// `unaligned`, with no check of alignment either.
    fn in_step(mut self) -> Self {
        self.rows().fit = Fit::InStep;
        self.unaligned()
    }

    /// `in_step`, in teams of the fewest threads that a fringe needs. Such rows are bound by
    /// arithmetic, and their vectors take few lines, so those are loaded element by element.
    fn narrow(mut self) -> Self {
        self.rows().fit = Fit::Matrices;
        self.unaligned().one_block()
    }

    /// A block has neighbouring rows.
    fn in_order(mut self) -> Self {
        self.rows().in_order = true;
        self
    }

    fn one_slab(mut self) -> Self {
        self.rows().one_slab = true;
        self
    }

    /// A team is within one block.
    fn one_block(mut self) -> Self {
        self.rows().one_block = true;
        self
    }

    fn one_stage(mut self) -> Self {
        self.rows().one_stage = true;
        self
    }

    /// A team for every row.
    fn one_turn(mut self) -> Self {
        self.rows().one_turn = true;
        self.one_stage()
    }

    /// A multiple of `batch` spans a thread, which it takes that many at a time: 1 to 4.
    fn batch(mut self, batch: u32) -> Self {
        assert!((1..=super::MAX_BATCH as u32).contains(&batch));
        self.rows().batch = batch as u8;
        self
    }

    /// Exactly `steps` spans a thread, with no loop over them.
    fn steps(mut self, steps: u32) -> Self {
        self.rows().exact_steps = true;
        self.batch(steps)
    }

    /// One turn of `steps` spans, which the body [keeps](super::Spans::keep) with no stash. It goes last.
    fn in_registers(self, steps: u32) -> Self {
        self.one_turn().off_chip().steps(steps)
    }
}

impl ForRows for RowForm {
    fn rows(&mut self) -> &mut RowForm {
        self
    }
}

impl Specialiser {
    /// The entry takes its rows to have this form, and its own element type.
    #[inline(always)]
    pub fn tiling(&mut self, tiling: &mut Tiling, form: RowForm) {
        let (batch, rows, fit) = (u32::from(form.batch), form.one_turn, form.fit);
        let plan = &mut tiling.plan;
        self.fix(&mut tiling.precision, self.precision);
        self.fix_some(&mut plan.on_chip, form.on_chip);
        let framing = form.aligned.map(|aligned| match plan.framing {
            _ if aligned => Framing::Aligned,
            Framing::Shifted => Framing::Shifted,
            _ => Framing::Fixed,
        });
        self.fix_some(&mut plan.framing, framing);
        self.fix_some(&mut plan.in_step, (fit != Fit::Unknown).then_some(true));
        self.fix_some(&mut plan.interleaved, form.in_order.then_some(false));
        self.fix_some(&mut plan.shape.slabs, form.one_slab.then_some(Slabs::ONE));
        self.fix_some(&mut plan.stages, form.one_stage.then_some(1));
        self.fix_some(&mut plan.cluster, form.one_block.then_some(1));
        self.fix_some(&mut plan.one_turn, rows.then_some(true));

        let mut steps = if form.exact_steps {
            batch
        } else {
            plan.steps / batch * batch
        };
        if form.is_narrow() {
            self.fix(&mut plan.threads, FRINGE_THREADS);
            steps = steps.min(NARROW_STEPS);
        }
        self.fix(&mut plan.steps, steps);
        self.rows = Some(form);
        if self.overwrites {
            tiling.unrolling = Unrolling {
                batch,
                spans: form.exact_steps,
                rows,
                fit,
            };
        }
    }
}
