//! What a reference says of a call's outputs.

use super::{
    Case, Role,
    reference::{Approx, Dense},
};
use std::collections::BTreeMap;

/// The outputs, row after row. It may have some that the call lacks, and it has no transposed one:
/// that is a copy of the first.
#[derive(Default)]
pub struct Expected(BTreeMap<Role, Vec<Approx>>);

impl Expected {
    pub fn get(&self, role: Role) -> &[Approx] {
        self.0.get(role).map_or(&[], Vec::as_slice)
    }

    pub fn take(&mut self, role: Role) -> Vec<Approx> {
        self.0.remove(role).unwrap_or_default()
    }

    /// Appends to an output.
    pub fn add(&mut self, role: Role, values: impl IntoIterator<Item = impl Into<Approx>>) {
        let values = values.into_iter().map(Into::into);
        self.0.entry(role).or_default().extend(values);
    }

    /// Shares `whole` out among those of these outputs that the case has, along `axis`.
    pub fn add_parts(&mut self, case: &Case, roles: &[Role], axis: usize, whole: &Dense) {
        let mut first = [0; 2];
        for &role in roles.iter().filter(|role| case.has(role)) {
            let (shape, mut size) = (case.shape(role), whole.size);
            size[axis] = size[axis].min([shape.rows, shape.columns][axis]);
            self.add(role, whole.part(first, size).values);
            first[axis] += size[axis];
        }
    }
}

/// What is known of an output of one value, from some of the rows.
pub enum Total {
    SameOnAnyRows,
    Value(Approx),
    /// It rounds to the largest magnitude in this FP8 output.
    LargestOf(Role),
}

pub fn transpose<T: Copy>(rows: &[T], columns: usize) -> Vec<T> {
    let column = |column| rows.iter().skip(column).step_by(columns).copied();
    (0..columns).flat_map(column).collect()
}
