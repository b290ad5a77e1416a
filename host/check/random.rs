//! Seeded random cases: shapes, types, strides, alignments, options and plans.

use super::{Case, FLOATS, Kind, Layout, PlanChoice, Role, Role::*};
use crate::{DType::*, Reduction, Rounding, Schedule};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

const MOST_ELEMENTS: usize = 1 << 17;
const MOST_ROWS: usize = 4096;

/// The case that `seed` stands for, on any device.
pub fn random_case(seed: u64) -> Case {
    random_case_within(seed, MOST_ELEMENTS)
}

/// A case of about `elements` at most.
pub fn random_case_within(seed: u64, elements: usize) -> Case {
    let mut dice = Dice(SmallRng::seed_from_u64(seed));
    let columns = dice
        .size_up_to(elements)
        .next_multiple_of(dice.pick(&[1, 8, 16]));
    let heads = dice.pick(&[1, 1, 2, 3]);
    let rows = dice
        .size_up_to((elements / columns).min(MOST_ROWS))
        .next_multiple_of(heads);
    let rows = if dice.one_in(50) { 0 } else { rows };

    let mut case = Case::new(dice.pick(&Kind::ALL), dice.pick(&FLOATS), rows, columns);
    (case.name, case.seed) = (format!("random/{seed}/{}", case.name), seed);
    // Most entries are for plain calls, which independent choices would almost never make.
    let is_plain = dice.one_in(3);
    case = dice.operands(case, is_plain);
    if !is_plain {
        case = dice.options(case);
    }
    if dice.one_in(2) {
        case = dice.layouts(case, heads);
    }
    dice.launch(case)
}

struct Dice(SmallRng);

impl Dice {
    fn one_in(&mut self, outcomes: u32) -> bool {
        self.0.random_ratio(1, outcomes)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).expect("there are choices")
    }

    /// Every power of two is as likely as any other.
    fn size_up_to(&mut self, most: usize) -> usize {
        (most.max(1) as f64 + 1.0).powf(self.0.random()) as usize
    }

    fn operands(&mut self, case: Case, is_plain: bool) -> Case {
        let kind = case.kind;
        let mut roles = kind.usual().to_vec();
        if !is_plain {
            roles.retain(|_| !self.one_in(5));
            roles.extend(kind.unusual().iter().filter(|_| self.one_in(2)));
        }
        if roles.contains(&Sum) {
            roles.push(Residual);
        }
        if kind == Kind::CrossEntropy && !roles.contains(&Gradient) {
            roles.retain(|&role| role != Upstream);
        }
        let mut case = case.with(&roles);
        for &role in kind.may_be_f32() {
            if !is_plain && case.has(role) && self.one_in(4) {
                case = case.typed(role, F32);
            }
        }
        if matches!(kind, Kind::Forward(_)) && self.one_in(4) {
            case = self.fp8(case);
        }
        case
    }

    fn fp8(&mut self, case: Case) -> Case {
        let fp8 = self.pick(&[E4M3, E4M3, E5M2]);
        let case = match self.one_in(3) {
            true => case.quantized_by_row(fp8),
            false => case.quantized(fp8),
        };
        case.with(self.pick(&[&[][..], &[Transposed]]))
    }

    fn options(&mut self, mut case: Case) -> Case {
        case.eps = self.pick(&[1e-6, 1e-5, 0.25]);
        case.weight_offset = self.pick(&[0.0, 0.0, 1.0]);
        case.rounding = self.pick(&[Rounding::Single, Rounding::Llama]);
        case.upstream_per_row = self.one_in(2);
        case.loss.reduction = self.pick(&[Reduction::None, Reduction::Sum, Reduction::Mean]);
        case.loss.ignore_index = self.pick(&[-100, -100, -1, 0]);
        case.loss.label_smoothing = self.pick(&[0.0, 0.0, 0.1, 0.9]);
        case.loss.z_loss = self.pick(&[0.0, 0.0, 1e-4, 0.1]);
        case.loss.softcap = self.pick(&[None, None, Some(2.0), Some(30.0)]);
        case.loss.empty_mean_is_zero = self.one_in(2);
        let index = self.pick(&[I32, I64]);
        match case.kind {
            Kind::Forward(_) if self.one_in(8) => {
                let source_rows = self.size_up_to(2 * case.rows);
                case.indexed(index, source_rows)
            }
            Kind::Forward(_) | Kind::Backward(_) => case,
            Kind::CrossEntropy | Kind::CrossEntropyBackward => case.typed(Targets, index),
        }
    }

    fn layouts(&mut self, mut case: Case, heads: usize) -> Case {
        for role in case.roles() {
            if self.one_in(3) {
                case = case.shifted(role, self.0.random_range(1..17));
            }
        }
        for role in case.matrices() {
            if self.one_in(2) {
                let layout = self.layout(&case, role, heads);
                case = case.laid_out(role, layout);
            }
        }
        let (output, input) = self.pick(case.kind.may_be_in_place());
        if self.one_in(2) && can_replace(&case, output, input) {
            case = case.in_place(output, input);
        }
        case
    }

    fn layout(&mut self, case: &Case, role: Role, heads: usize) -> Layout {
        let may_gather = role == X && matches!(case.kind, Kind::Forward(_));
        let column_stride = match may_gather && self.one_in(4) {
            true => self.pick(&[-1, 0, 2, 3]),
            false => 1_i64,
        };
        let row_len = case.shape(role).columns as i64 * column_stride.abs().max(1);
        let row_stride = self.stride(row_len);
        let repeats = !case.is_output(role) && self.one_in(8);
        let layout = Layout::rows(if repeats { 0 } else { row_stride }).columns(column_stride);
        let has_other_rows = role == Transposed || (role == X && case.has(RowIndices));
        match heads > 1 && !has_other_rows {
            true => layout.slabs(heads, self.stride(heads as i64 * row_stride.abs())),
            false => layout,
        }
    }

    /// A stride, in either direction, that steps over `len` elements.
    fn stride(&mut self, len: i64) -> i64 {
        (len + self.pick(&[0, 0, 1, 3, 8, 16, 48])) * self.pick(&[1, 1, 1, -1])
    }

    fn launch(&mut self, mut case: Case) -> Case {
        use Schedule::*;
        case.options.schedule = match case.needs_gather() {
            true => self.pick(&[Auto, Gather]),
            false => self.pick(&[Auto, Tiled, Gather, Persistent]),
        };
        case.options.batch_invariant = self.one_in(6);
        case.options.sm_margin = self.pick(&[0, 0, 0, 1, 5]);
        if self.one_in(2) {
            case.plan = PlanChoice::Candidate(self.0.random_range(0..1000));
        }
        case
    }
}

fn can_replace(case: &Case, output: Role, input: Role) -> bool {
    if !case.has(output) || !case.has(input) || case.needs_gather() {
        return false;
    }
    let shape = case.shape(input);
    shape.dtype == case.shape(output).dtype && shape.row_stride != 0
}
