//! What a case's outputs should be: the reference, applied to every row.

use super::{
    Case, Kind,
    inputs::Inputs,
    operand::{Role, Role::*},
};
use crate::{
    Norm,
    reference::{self, Approx},
};
use std::collections::BTreeMap;

/// Every output that the operation has, row after row.
#[derive(Default)]
pub(super) struct Expected(BTreeMap<Role, Vec<Approx>>);

impl Expected {
    pub fn new(case: &Case, inputs: &Inputs) -> Self {
        let mut expected = Self::default();
        match case.kind {
            Kind::Forward(norm) => expected.forward(case, inputs, norm),
            Kind::Backward(norm) => expected.backward(case, inputs, norm),
            Kind::CrossEntropy | Kind::CrossEntropyBackward => expected.loss(case, inputs),
        }
        expected
    }

    pub fn get(&self, role: Role) -> &[Approx] {
        self.0.get(&role).map_or(&[], Vec::as_slice)
    }

    fn add(&mut self, role: Role, values: impl IntoIterator<Item = impl Into<Approx>>) {
        let values = values.into_iter().map(Into::into);
        self.0.entry(role).or_default().extend(values);
    }

    fn forward(&mut self, case: &Case, inputs: &Inputs, norm: Norm) {
        let definition = inputs.norm(case, norm);
        let scale = inputs.get(Scale).map(|scale| scale[0]);
        let mut amax = inputs.get(Amax).map(|amax| Approx::exact(amax[0]));
        for row in 0..case.rows {
            let mut x = source_row(case, inputs, row);
            if let Some(residual) = inputs.row(case, Residual, row) {
                let rounded_as = if case.has(Sum) { Sum } else { X };
                x = reference::add_residual(&x, residual, case.shape(rounded_as).dtype);
                self.add(Sum, x.iter().copied());
            }
            let result = definition.forward(&x);
            self.add(Mean, [result.mean]);
            self.add(Rstd, [result.rstd]);
            amax = amax.map(|amax| reference::amax(amax, &result.y));
            if case.has(RowScaleInv) {
                let scale_inv = reference::row_scale_inv(case.shape(Y).dtype, &result.y);
                self.add(RowScaleInv, [scale_inv]);
                self.add(Y, result.y.into_iter().map(|y| y / scale_inv));
            } else {
                let scaled = |y| scale.map_or(y, |scale| y * scale);
                self.add(Y, result.y.into_iter().map(scaled));
            }
        }
        self.add(Amax, amax);
        self.add(ScaleInv, scale.map(|scale| Approx::exact(1.0) / scale));
        if case.has(Transposed) {
            self.add(Transposed, transpose(self.get(Y), case.columns));
        }
    }

    fn backward(&mut self, case: &Case, inputs: &Inputs, norm: Norm) {
        let definition = inputs.norm(case, norm);
        let mut sums = vec![[reference::Sum::default(); 2]; case.columns];
        let [x, dy] = [X, Dy].map(|role| inputs.0[&role].chunks(case.columns));
        for (row, (x, dy)) in x.zip(dy).enumerate() {
            let [mean, rstd] = [Mean, Rstd].map(|role| inputs.0[&role][row]);
            let result = definition.backward(x, dy, mean, rstd, inputs.row(case, Dsum, row));
            for (column, [dweight, dbias]) in sums.iter_mut().enumerate() {
                *dweight += result.dweight_terms[column];
                *dbias += result.dbias_terms[column];
            }
            self.add(Dx, result.dx);
        }
        self.add(Dweight, sums.iter().map(|[dweight, _]| dweight.total()));
        self.add(Dbias, sums.iter().map(|[_, dbias]| dbias.total()));
    }

    fn loss(&mut self, case: &Case, inputs: &Inputs) {
        let definition = inputs.loss(case);
        let targets = inputs.0[&Targets].iter().map(|&target| target as i64);
        let targets: Vec<_> = targets.collect();
        let denominator = definition.denominator(&targets);
        let mut losses = Vec::new();
        for (row, logits) in inputs.0[&Logits].chunks(case.columns).enumerate() {
            let upstream = inputs.get(Upstream).map_or(1.0, |all| all[row % all.len()]);
            let result = definition.row(logits, targets[row], upstream, denominator);
            losses.push(result.loss);
            self.add(Lse, [result.lse]);
            match inputs.row(case, Gradient, row) {
                Some(held) if upstream == 1.0 => self.add(Gradient, held.iter().copied()),
                _ => self.add(Gradient, result.gradient),
            }
        }
        self.add(Loss, definition.reduce(&losses, &targets));
        let any_bad = targets.iter().any(|&target| definition.is_bad(target));
        let flag = |before: &[f64]| if any_bad { 1.0 } else { before[0] };
        self.add(BadTarget, inputs.get(BadTarget).map(flag));
    }
}

/// The row of x that goes with `row` of the other operands.
fn source_row(case: &Case, inputs: &Inputs, row: usize) -> Vec<f64> {
    let index = inputs.get(RowIndices).map_or(row as f64, |all| all[row]);
    let mut rows = inputs.0[&X].chunks(case.columns);
    match rows.nth(index as usize) {
        Some(x) if index >= 0.0 => x.to_vec(),
        _ => vec![f64::NAN; case.columns],
    }
}

pub(super) fn transpose<T: Copy>(rows: &[T], columns: usize) -> Vec<T> {
    let column = |column| rows.iter().skip(column).step_by(columns).copied();
    (0..columns).flat_map(column).collect()
}
