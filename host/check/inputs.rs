//! What a case's operands hold before the call.

use super::{
    Case, Kind,
    operand::{Role, Role::*},
};
use crate::{
    DType,
    reference::{Approx, LossDefinition, NormDefinition, round},
};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

/// The values of every operand that has some, row after row, as its type holds them.
pub(super) struct Inputs(pub BTreeMap<Role, Vec<f64>>);

impl Inputs {
    pub fn new(case: &Case) -> Self {
        let is_read = |&role: &Role| match role {
            Mean | Rstd | Lse => false,
            Amax | BadTarget => true,
            Gradient => case.holds_unit_gradient,
            _ => !case.is_output(role),
        };
        let roles = case.roles().into_iter().filter(is_read);
        let mut inputs = Self(roles.map(|role| (role, values(case, role))).collect());
        inputs.add_statistics(case);
        inputs
    }

    pub fn get(&self, role: Role) -> Option<&[f64]> {
        self.0.get(&role).map(Vec::as_slice)
    }

    pub fn row(&self, case: &Case, role: Role, row: usize) -> Option<&[f64]> {
        Some(&self.get(role)?[row * case.columns..][..case.columns])
    }

    pub fn norm(&self, case: &Case, norm: crate::Norm) -> NormDefinition<'_> {
        NormDefinition {
            weight: self.get(Weight),
            weight_offset: case.weight_offset,
            bias: self.get(Bias),
            rounding: case.rounding,
            ..NormDefinition::new(norm, case.dtype, case.eps)
        }
    }

    pub fn loss(&self, case: &Case) -> LossDefinition<'_> {
        LossDefinition {
            options: case.loss,
            classes: case.columns,
            class_weights: self.get(ClassWeights),
        }
    }

    /// Gives a backward what its forward would have stored.
    fn add_statistics(&mut self, case: &Case) {
        let stored = |statistic: Approx| round(DType::F32, statistic.value);
        match case.kind {
            Kind::Backward(norm) => {
                let definition = NormDefinition::new(norm, case.dtype, case.eps);
                let rows = self.0[&X].chunks(case.columns);
                let rows = rows.map(|x| definition.statistics(x));
                let (means, rstds) = rows
                    .map(|(mean, rstd)| (stored(mean), stored(rstd)))
                    .unzip();
                self.0.extend([(Mean, means), (Rstd, rstds)]);
            }
            Kind::CrossEntropyBackward => {
                let definition = self.loss(case);
                let rows = self.0[&Logits].chunks(case.columns);
                let lse = rows.map(|logits| stored(definition.lse(logits))).collect();
                self.0.insert(Lse, lse);
            }
            Kind::Forward(_) | Kind::CrossEntropy => {}
        }
    }
}

/// A seed that follows from `key`.
pub(super) fn seed_from(key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish()
}

fn values(case: &Case, role: Role) -> Vec<f64> {
    let shape = case.shape(role);
    let first_row = case.first_row * usize::from(case.goes_by_row(role));
    // Places that a zero stride puts at one address hold one value.
    let distinct = |index: usize, stride: i64| if stride == 0 { 0 } else { index };

    let mut values = Vec::with_capacity(shape.total_rows() * shape.columns);
    for row in 0..shape.total_rows() {
        let slab = distinct(row / shape.rows, shape.slab_stride);
        let row = first_row + slab * shape.rows + distinct(row % shape.rows, shape.row_stride);
        let drawn = match &case.operands[&role].values {
            Some(given) => (0..shape.columns).map(|at| given.0(row, at)).collect(),
            None => random_row(case, role, row, shape.columns),
        };
        let drawn = (0..shape.columns).map(|at| drawn[distinct(at, shape.column_stride)]);
        values.extend(drawn.map(|value| round(shape.dtype, value)));
    }
    values
}

/// Each row has a generator of its own, so that an excerpt draws the same values as the whole. Rows
/// differ in centre and spread, so that one row's statistics are wrong for any other.
fn random_row(case: &Case, role: Role, row: usize, len: usize) -> Vec<f64> {
    let mut random = SmallRng::seed_from_u64(seed_from((case.seed, role, row)));
    let (centre, spread) = match role {
        Targets if random.random_ratio(1, 6) => (case.loss.ignore_index as f64, 0.0),
        Targets => (random.random_range(0..case.columns) as f64, 0.0),
        RowIndices => {
            let source_rows = case.shape(X).total_rows();
            (random.random_range(0..source_rows) as f64, 0.0)
        }
        BadTarget => (0.0, 0.0),
        Amax => (0.25, 0.25),
        // The larger of these saturate E4M3.
        Scale => (random.random_range(-1.0..8.0_f64).exp2(), 0.0),
        ClassWeights => (1.25, 1.0),
        Weight | Bias | Upstream => (0.5, 2.0),
        _ => {
            let spread = random.random_range(-3.0..4.0_f64).exp2();
            (random.random_range(-spread..spread), spread)
        }
    };
    let draw = |_| centre + spread * (2.0 * random.random::<f64>() - 1.0);
    (0..len).map(draw).collect()
}
