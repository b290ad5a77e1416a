//! Seeded random cases: shapes, types, strides, alignments, options and plans.

use crate::{
    DType::*,
    Schedule,
    catalog::kinds,
    spec::{Case, Dice, FLOATS, PlanChoice, Role, Strides},
};
use rand::{Rng, seq::IndexedRandom};
use rowfuse_ops::{Extent, Types};

const MOST_ELEMENTS: usize = 1 << 17;
const MOST_ROWS: usize = 4096;

/// The case that `seed` stands for, on any device.
pub fn random_case(seed: u64) -> Case {
    random_case_within(seed, MOST_ELEMENTS)
}

/// A case of about `elements` at most.
pub fn random_case_within(seed: u64, elements: usize) -> Case {
    let mut dice = Dice::new(seed);
    let columns = dice
        .size_up_to(elements)
        .next_multiple_of(dice.pick(&[1, 8, 16]));
    let heads = dice.pick(&[1, 1, 2, 3]);
    let rows = dice
        .size_up_to((elements / columns).min(MOST_ROWS))
        .next_multiple_of(heads);
    let rows = if dice.one_in(50) { 0 } else { rows };

    let mut case = Case::new(dice.pick(&kinds()), dice.pick(&FLOATS), rows, columns);
    (case.name, case.seed) = (format!("random/{seed}/{}", case.name), seed);
    // Most entries are for plain calls, which independent choices would almost never make.
    let is_plain = dice.one_in(3);
    case = operands(&mut dice, case, is_plain);
    case = case
        .kind
        .mend(case.kind.randomise(case, &mut dice, is_plain));
    if dice.one_in(2) {
        case = layouts(&mut dice, case, heads);
    }
    launch(&mut dice, case)
}

fn operands(dice: &mut Dice, case: Case, is_plain: bool) -> Case {
    let optional = case.kind.roles();
    let mut roles = optional.usual.to_vec();
    if is_plain {
        return case.with(&roles);
    }
    roles.retain(|_| !dice.one_in(5));
    roles.extend(optional.unusual.iter().filter(|_| dice.one_in(2)));
    let mut case = case.with(&roles);
    for role in case.roles() {
        case = match case.declaration(role).1.types {
            Types::ElementOrF32 if dice.one_in(4) => case.typed(role, F32),
            Types::Index if dice.one_in(2) => case.typed(role, I32),
            _ => case,
        };
    }
    case
}

fn layouts(dice: &mut Dice, mut case: Case, heads: usize) -> Case {
    for role in case.roles() {
        if dice.one_in(3) {
            case = case.shifted(role, dice.0.random_range(1..17));
        }
    }
    for role in case.matrices() {
        if dice.one_in(2) {
            let strides = layout(dice, &case, role, heads);
            case = case.laid_out(role, strides);
        }
    }
    let pairs = case.kind.may_be_in_place();
    match pairs.choose(&mut dice.0) {
        Some(&(output, input)) if dice.one_in(2) && can_replace(&case, output, input) => {
            case.in_place(output, input)
        }
        _ => case,
    }
}

fn layout(dice: &mut Dice, case: &Case, role: Role, heads: usize) -> Strides {
    let may_gather = case.declaration(role).1.may_skip_columns;
    let column_stride = match may_gather && dice.one_in(4) {
        true if case.is_output(role) => dice.pick(&[-1, 2, 3]),
        true => dice.pick(&[-1, 0, 2, 3]),
        false => 1_i64,
    };
    let row_len = case.shape(role).columns as i64 * column_stride.abs().max(1);
    let row_stride = stride(dice, row_len);
    let repeats = !case.is_output(role) && dice.one_in(8);
    let layout = Strides::rows(if repeats { 0 } else { row_stride }).columns(column_stride);
    let has_other_rows = case.extent(role) != Extent::Rows;
    match heads > 1 && !has_other_rows {
        true => layout.slabs(heads, stride(dice, heads as i64 * row_stride.abs())),
        false => layout,
    }
}

/// A stride, in either direction, that steps over `len` elements.
fn stride(dice: &mut Dice, len: i64) -> i64 {
    (len + dice.pick(&[0, 0, 1, 3, 8, 16, 48])) * dice.pick(&[1, 1, 1, -1])
}

fn launch(dice: &mut Dice, mut case: Case) -> Case {
    use Schedule::*;
    case.options.schedule = match case.needs_gather() {
        true => dice.pick(&[Auto, Gather]),
        false => dice.pick(&[Auto, Tiled, Gather, Persistent]),
    };
    case.options.batch_invariant = dice.one_in(6);
    case.options.sm_margin = dice.pick(&[0, 0, 0, 1, 5]);
    if dice.one_in(2) {
        case.plan = PlanChoice::Candidate(dice.0.random_range(0..1000));
    }
    case
}

fn can_replace(case: &Case, output: Role, input: Role) -> bool {
    if !case.has(output) || !case.has(input) || case.needs_gather() {
        return false;
    }
    let shape = case.shape(input);
    let may_skip = case.declaration(output).1.may_skip_columns;
    shape.dtype == case.shape(output).dtype
        && shape.row_stride != 0
        && (shape.column_stride == 1 || may_skip && shape.column_stride != 0)
}
