//! What a reference says of a call's outputs.

use super::{Role, reference::Approx};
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
