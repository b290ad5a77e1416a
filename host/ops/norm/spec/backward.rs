//! The spec of a norm's backward.

use super::{EPS, NormDefinition, cases, random_weighting};
use crate::{
    DType, Norm,
    raw::{Array, NormBackward},
    spec::{
        Call, Case, Dice, Expected, Inputs, Roles, Routes, Spec, Table,
        reference::{Approx, Sum, round},
    },
};

pub struct Backward(pub Norm);

impl Spec for Backward {
    fn name(&self) -> &'static str {
        match self.0 {
            Norm::Rms => "rms-bwd",
            Norm::Layer => "layer-bwd",
        }
    }

    fn blank(&self) -> Call {
        let (matrix, array) = (Case::PLACEHOLDER, Array::new(0, DType::F32, 1));
        Box::new(NormBackward::new(self.0, matrix, matrix, array, matrix))
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let settings: &NormBackward = case.settings();
        let definition = NormDefinition {
            weight: inputs.get("weight"),
            weight_offset: settings.weight_offset,
            rounding: settings.rounding,
            ..NormDefinition::new(self.0, case.dtype, EPS)
        };
        let mut expected = Expected::default();
        let mut sums = vec![[Sum::default(); 2]; inputs.columns];
        for ((row, x), (_, dy)) in inputs.rows_of("x").zip(inputs.rows_of("dy")) {
            let [mean, rstd] =
                ["mean", "rstd"].map(|role| inputs.get(role).map_or(0.0, |all| all[row]));
            let result = definition.backward(x, dy, mean, rstd, inputs.row("dsum", row));
            for (column, [dweight, dbias]) in sums.iter_mut().enumerate() {
                *dweight += result.dweight_terms[column];
                *dbias += result.dbias_terms[column];
            }
            expected.add("rounded_dx", result.dx.iter().copied());
            expected.add("dx", result.dx);
        }
        expected.add("dweight", sums.iter().map(|[dweight, _]| dweight.total()));
        expected.add("dbias", sums.iter().map(|[_, dbias]| dbias.total()));
        expected
    }

    fn roles(&self) -> Roles {
        let (needed, usual): (&[_], &[_]) = match self.0 {
            Norm::Rms => (&[], &["weight", "dweight"]),
            Norm::Layer => (&["mean"], &["weight", "dweight", "dbias"]),
        };
        Roles {
            needed,
            usual,
            unusual: &["dsum", "dbias", "rounded_dx"],
        }
    }

    fn routes(&self) -> Routes {
        Routes::Summing
    }

    fn derive_inputs(&self, case: &Case, inputs: &mut Inputs) {
        let stored = |statistic: Approx| round(DType::F32, statistic.value);
        let definition = NormDefinition::new(self.0, case.dtype, EPS);
        let rows = inputs.rows_of("x").map(|(_, x)| definition.statistics(x));
        let (means, rstds) = rows
            .map(|(mean, rstd)| (stored(mean), stored(rstd)))
            .unzip();
        inputs.values.extend([("mean", means), ("rstd", rstds)]);
    }

    fn cases(&'static self, table: &mut Table) {
        cases::of_backward(table, self.0);
    }

    fn randomise(&self, case: Case, dice: &mut Dice, is_plain: bool) -> Case {
        if is_plain {
            case
        } else {
            random_weighting(case, dice)
        }
    }
}
