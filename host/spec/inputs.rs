//! What a case's operands hold before the call.

use super::{
    Case, Dice, Role,
    reference::{Dense, round},
};
use rand::Rng;
use rowfuse_ops::{Access, Extent, Operand};
use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

/// The values of every operand that has some, as its type holds them.
#[derive(Default)]
pub struct Inputs {
    /// The rows that the matrices hold, in rising order. All other operands are whole.
    pub rows: Vec<usize>,
    pub columns: usize,
    pub values: BTreeMap<Role, Vec<f64>>,
}

impl Inputs {
    /// Every row, with the values that the case gives, or else random ones.
    pub fn new(case: &Case) -> Self {
        let operands = case.unplaced().operands().into_iter().map(|(it, _)| it);
        let read = operands.filter(|it| case.has(it.name) && it.access != Access::Write);
        let mut inputs = Self {
            rows: (0..case.rows).collect(),
            columns: case.columns,
            values: read.map(|it| (it.name, values(case, &it))).collect(),
        };
        case.kind.derive_inputs(case, &mut inputs);
        inputs
    }

    pub fn get(&self, role: Role) -> Option<&[f64]> {
        self.values.get(role).map(Vec::as_slice)
    }

    /// An operand that is there, and whole.
    pub fn matrix(&self, case: &Case, role: Role) -> Dense<f64> {
        let (shape, values) = (case.shape(role), self.values[role].clone());
        let size = [shape.total_rows(), shape.columns];
        Dense { size, values }
    }

    /// The first of these operands, and along `axis` those of the rest that are there.
    pub fn joined(&self, case: &Case, roles: &[Role], axis: usize) -> Dense<f64> {
        let part = |role| case.has(role).then(|| self.matrix(case, role));
        let join = |whole: Dense<f64>, &role| whole.joined(part(role), axis);
        roles[1..].iter().fold(self.matrix(case, roles[0]), join)
    }

    /// One of [`rows`](Self::rows), of a matrix.
    pub fn row(&self, role: Role, row: usize) -> Option<&[f64]> {
        let place = self.rows.binary_search(&row).ok()?;
        Some(&self.get(role)?[place * self.columns..][..self.columns])
    }

    /// Each row's number, with that row of a matrix that must be there.
    pub fn rows_of(&self, role: Role) -> impl Iterator<Item = (usize, &[f64])> {
        (self.rows.iter().copied()).zip(self.values[role].chunks(self.columns))
    }
}

/// A seed that follows from `key`.
pub fn seed_from(key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish()
}

fn values(case: &Case, operand: &Operand) -> Vec<f64> {
    let (role, shape) = (operand.name, case.shape(operand.name));
    let first_row = case.first_row * usize::from(case.goes_by_row(role));
    // Places that a zero stride puts at one address hold one value.
    let distinct = |index: usize, stride: i64| if stride == 0 { 0 } else { index };

    let mut values = Vec::with_capacity(shape.total_rows() * shape.columns);
    for row in 0..shape.total_rows() {
        let slab = distinct(row / shape.rows, shape.slab_stride);
        let row = first_row + slab * shape.rows + distinct(row % shape.rows, shape.row_stride);
        let drawn = match &case.operands[role].values {
            Some(given) => (0..shape.columns).map(|at| given.0(row, at)).collect(),
            None => random_row(case, operand, row, shape.columns),
        };
        let drawn = (0..shape.columns).map(|at| drawn[distinct(at, shape.column_stride)]);
        values.extend(drawn.map(|value| round(shape.dtype, value)));
    }
    values
}

/// Each row has a generator of its own, so that an excerpt draws the same values as the whole. Rows
/// differ in centre and spread, so that one row's statistics are wrong for any other.
fn random_row(case: &Case, operand: &Operand, row: usize, len: usize) -> Vec<f64> {
    let mut dice = Dice::new(seed_from((case.seed, operand.name, row)));
    let own = case.kind.draw(operand.name, &mut dice);
    let (centre, spread) = own.unwrap_or_else(|| match (operand.indexing, operand.extent) {
        (Some(indexing), _) => match indexing.ignored {
            Some(ignored) if dice.one_in(6) => (ignored as f64, 0.0),
            _ => (dice.0.random_range(0..indexing.limit) as f64, 0.0),
        },
        (None, Extent::Rows | Extent::Source | Extent::Table) => {
            let spread = dice.between(-3.0, 4.0).exp2();
            (dice.between(-spread, spread), spread)
        }
        _ if operand.access == Access::Update => (0.0, 0.0),
        _ => (0.5, 2.0),
    });
    let draw = |_| centre + spread * (2.0 * dice.0.random::<f64>() - 1.0);
    (0..len).map(draw).collect()
}
