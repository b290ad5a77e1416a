//! What samples of a call's outputs should hold, worked out from its inputs before it runs.

use super::{
    call::Call,
    data::{as_column, as_row},
    failure::Failure,
    probe::Probe,
};
use crate::{
    Reduction,
    raw::{Array, CrossEntropy, Matrix, NormBackward, NormForward},
    reference::{self, Approx, LossDefinition, NormDefinition, Sum},
};

/// The sampled rows hold about this many elements, within the limits on their number.
const SAMPLED_ELEMENTS: usize = 1 << 17;
const MIN_SAMPLED_ROWS: usize = 3;
const MAX_SAMPLED_ROWS: usize = 16;
const SAMPLED_COLUMNS: usize = 8;

/// A part of an output.
#[derive(Clone, Debug)]
pub enum Part {
    Row(usize),
    Column(usize),
    /// These elements of an output with a single row.
    Elements(Vec<usize>),
}

/// One thing that must be true after a call.
#[derive(Clone, Debug)]
pub enum Claim {
    Values {
        name: &'static str,
        output: Matrix,
        part: Part,
        values: Vec<Approx>,
    },
    /// At the scale 1, `amax` rounds to the largest magnitude in the whole of `y`.
    Amax { amax: Array, y: Matrix },
}

/// The claims about `call`, whose inputs are in place. `setup` is the call that ran before it.
pub fn claims(probe: Probe, call: &Call, setup: Option<&Call>) -> Result<Vec<Claim>, Failure> {
    let mut claims = Claims {
        probe,
        list: Vec::new(),
    };
    match (call, setup) {
        (Call::Forward(forward), _) => claims.forward(forward)?,
        (Call::Backward(backward), _) => {
            claims.backward_rows(backward)?;
            claims.backward_columns(backward)?;
        }
        (Call::Loss(loss), Some(Call::Loss(of_rows))) => claims.loss(loss, of_rows.loss)?,
        (Call::Loss(loss), _) => claims.loss(loss, loss.loss)?,
    }
    Ok(claims.list)
}

struct Claims<'a> {
    probe: Probe<'a>,
    list: Vec<Claim>,
}

impl Claims<'_> {
    fn forward(&mut self, call: &NormForward) -> Result<(), Failure> {
        let (weight, bias) = (self.optional(call.weight)?, self.optional(call.bias)?);
        let definition = NormDefinition {
            weight: weight.as_deref(),
            bias: bias.as_deref(),
            rounding: call.rounding,
            ..NormDefinition::new(call.norm, call.x.dtype, call.eps)
        };
        for row in sampled_rows(call.x) {
            let mut x = self.probe.row(call.x, row)?;
            if let (Some(residual), Some(sum)) = (call.residual, call.sum) {
                x = reference::add_residual(&x, &self.probe.row(residual, row)?, sum.dtype);
                let exact = x.iter().map(|&value| value.into()).collect();
                self.add("sum", Some(sum), Part::Row(row), exact);
            }
            let expected = definition.forward(&x);
            self.add(
                "mean",
                call.mean.map(as_column),
                Part::Row(row),
                vec![expected.mean],
            );
            self.add(
                "rstd",
                call.rstd.map(as_column),
                Part::Row(row),
                vec![expected.rstd],
            );
            if call.transposed.is_some() {
                self.add(
                    "transposed",
                    call.transposed,
                    Part::Column(row),
                    expected.y.clone(),
                );
            }
            self.add("y", Some(call.y), Part::Row(row), expected.y);
        }
        let one = vec![Approx::exact(1.0) / 1.0];
        self.add("scale_inv", call.scale_inv.map(as_row), Part::Row(0), one);
        self.list
            .extend(call.amax.map(|amax| Claim::Amax { amax, y: call.y }));
        Ok(())
    }

    fn backward_rows(&mut self, call: &NormBackward) -> Result<(), Failure> {
        let weight = self.optional(call.weight)?;
        let definition = NormDefinition {
            weight: weight.as_deref(),
            ..backward_definition(call)
        };
        for row in sampled_rows(call.x) {
            let (x, dy) = (self.probe.row(call.x, row)?, self.probe.row(call.dy, row)?);
            let mean = call
                .mean
                .map_or(Ok(0.0), |mean| self.probe.element(mean, row))?;
            let rstd = self.probe.element(call.rstd, row)?;
            let dx = definition.backward(&x, &dy, mean, rstd, None).dx;
            self.add("dx", Some(call.dx), Part::Row(row), dx);
        }
        Ok(())
    }

    /// A column's term depends on the rest of its row only through the stored statistics, so the
    /// reference can be given a few columns of every row.
    fn backward_columns(&mut self, call: &NormBackward) -> Result<(), Failure> {
        let columns = sample(call.x.columns, SAMPLED_COLUMNS);
        let (x, dy) = (
            self.probe.columns(call.x, &columns)?,
            self.probe.columns(call.dy, &columns)?,
        );
        let means = self.optional(call.mean)?;
        let mut sums = vec![[Sum::default(); 2]; columns.len()];
        for (row, rstd) in self.probe.array(call.rstd)?.into_iter().enumerate() {
            let across =
                |columns: &[Vec<f64>]| columns.iter().map(|column| column[row]).collect::<Vec<_>>();
            let mean = means.as_ref().map_or(0.0, |means| means[row]);
            let terms =
                backward_definition(call).backward(&across(&x), &across(&dy), mean, rstd, None);
            for (index, [dweight, dbias]) in sums.iter_mut().enumerate() {
                *dweight += terms.dweight_terms[index];
                *dbias += terms.dbias_terms[index];
            }
        }
        for (index, (name, output)) in [("dweight", call.dweight), ("dbias", call.dbias)]
            .into_iter()
            .enumerate()
        {
            let totals = sums.iter().map(|sums| sums[index].total()).collect();
            self.add(
                name,
                output.map(as_row),
                Part::Elements(columns.clone()),
                totals,
            );
        }
        Ok(())
    }

    /// A mean is held against `row_losses`, which an earlier call stored and had sampled. The
    /// reference would take seconds over all the rows.
    fn loss(&mut self, call: &CrossEntropy, row_losses: Array) -> Result<(), Failure> {
        let options = call.loss_options;
        let definition = LossDefinition {
            options,
            classes: call.logits.columns,
            class_weights: None,
        };
        let targets = self.probe.array(call.targets)?;
        let targets: Vec<_> = targets.into_iter().map(|target| target as i64).collect();
        let denominator = definition.denominator(&targets);
        let mut row_error = 0.0_f64;
        for row in sampled_rows(call.logits) {
            let logits = self.probe.row(call.logits, row)?;
            let expected = definition.row(&logits, targets[row], 1.0, denominator);
            row_error = row_error.max(expected.loss.error);
            self.add("gradient", call.gradient, Part::Row(row), expected.gradient);
            if options.reduction == Reduction::None {
                self.add(
                    "loss",
                    Some(as_column(call.loss)),
                    Part::Row(row),
                    vec![expected.loss],
                );
            }
        }
        if options.reduction != Reduction::None {
            // Both calls may be off by a row's error, in opposite directions.
            let stored = self.probe.array(row_losses)?.into_iter();
            let losses: Vec<_> = stored
                .map(|loss| Approx::computed(loss, 2.0 * row_error, 0.0))
                .collect();
            let reduced = definition.reduce(&losses, &targets);
            self.add("loss", Some(as_row(call.loss)), Part::Row(0), reduced);
        }
        Ok(())
    }

    fn optional(&self, array: Option<Array>) -> Result<Option<Vec<f64>>, Failure> {
        array.map(|array| self.probe.array(array)).transpose()
    }

    fn add(&mut self, name: &'static str, output: Option<Matrix>, part: Part, values: Vec<Approx>) {
        self.list.extend(output.map(|output| Claim::Values {
            name,
            output,
            part,
            values,
        }));
    }
}

/// With no weight. The backward has no use for eps.
fn backward_definition(call: &NormBackward) -> NormDefinition<'static> {
    NormDefinition {
        rounding: call.rounding,
        ..NormDefinition::new(call.norm, call.dy.dtype, 0.0)
    }
}

fn sampled_rows(matrix: Matrix) -> Vec<usize> {
    let count = (SAMPLED_ELEMENTS / matrix.columns).clamp(MIN_SAMPLED_ROWS, MAX_SAMPLED_ROWS);
    sample(matrix.rows, count)
}

/// The first index, the last, and others between. Steps of the golden ratio spread them evenly,
/// and keep them from lining up with any tiling.
fn sample(len: usize, count: usize) -> Vec<usize> {
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    if len <= count {
        return (0..len).collect();
    }
    let between =
        (0..count - 1).map(|step| ((step as f64 * GOLDEN_RATIO).fract() * len as f64) as usize);
    let mut indices: Vec<_> = between.chain([len - 1]).collect();
    indices.sort_unstable();
    indices.dedup();
    indices
}
