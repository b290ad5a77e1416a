//! What samples of a call's outputs should hold, worked out from its inputs before it runs.

use super::{failure::Failure, operands::present, probe::Probe};
use crate::{
    raw::{Array, Matrix},
    spec::{
        Call, Case, Inputs, Role, Total,
        reference::Approx,
        tables::{as_column, flat},
        transpose,
    },
};
use rowfuse_ops::{Access, Extent};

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
pub fn claims(
    probe: Probe,
    case: &Case,
    call: &Call,
    setup: Option<&Call>,
) -> Result<Vec<Claim>, Failure> {
    let count = (SAMPLED_ELEMENTS / case.columns).clamp(MIN_SAMPLED_ROWS, MAX_SAMPLED_ROWS);
    let inputs = some_rows(probe, case, call, sample(case.rows, count))?;
    let expected = case.kind.expect(case, &inputs);
    let operand = |role: Role| present(call).find(|(it, _)| it.name == role).expect(role).1;

    let mut claims = Vec::new();
    for (declared, output) in present(call).filter(|(it, _)| it.is_output()) {
        let name = declared.name;
        let claim = |output, part, values: &[Approx]| Claim::Values {
            name,
            output,
            part,
            values: values.to_vec(),
        };
        let by_row = |role, len| {
            inputs
                .rows
                .iter()
                .copied()
                .zip(expected.get(role).chunks(len))
        };
        match declared.extent {
            Extent::Rows => claims.extend(
                by_row(name, case.columns)
                    .map(|(row, values)| claim(output, Part::Row(row), values)),
            ),
            Extent::PerRow => {
                let output = as_column(flat(output));
                claims.extend(
                    by_row(name, 1).map(|(row, value)| claim(output, Part::Row(row), value)),
                );
            }
            Extent::Transposed => {
                let rows = by_row(case.kind.input_and_output().1, case.columns);
                claims.extend(rows.map(|(row, values)| claim(output, Part::Column(row), values)));
            }
            Extent::PerColumn => {
                let columns = sample(case.columns, SAMPLED_COLUMNS);
                let expected = case
                    .kind
                    .expect(case, &some_columns(probe, case, call, &columns)?);
                claims.push(claim(output, Part::Elements(columns), expected.get(name)));
            }
            Extent::One => claims.push(
                match case
                    .kind
                    .total(name, case, &inputs, &stored_by(probe, setup)?)
                {
                    Total::SameOnAnyRows => claim(output, Part::Row(0), expected.get(name)),
                    Total::Value(value) => claim(output, Part::Row(0), &[value]),
                    Total::LargestOf(role) => Claim::Amax {
                        amax: flat(output),
                        y: operand(role),
                    },
                },
            ),
            _ => {}
        }
    }
    Ok(claims)
}

fn some_rows(probe: Probe, case: &Case, call: &Call, rows: Vec<usize>) -> Result<Inputs, Failure> {
    let mut inputs = Inputs {
        rows,
        columns: case.columns,
        ..Inputs::default()
    };
    for (operand, matrix) in present(call).filter(|(it, _)| it.access != Access::Write) {
        let values = match operand.extent {
            Extent::Rows => {
                let rows = inputs.rows.iter().map(|&row| probe.row(matrix, row));
                rows.collect::<Result<Vec<_>, _>>()?.concat()
            }
            _ => probe.array(flat(matrix))?,
        };
        inputs.values.insert(operand.name, values);
    }
    Ok(inputs)
}

/// A few columns of every row.
fn some_columns(
    probe: Probe,
    case: &Case,
    call: &Call,
    columns: &[usize],
) -> Result<Inputs, Failure> {
    let mut inputs = Inputs {
        rows: (0..case.rows).collect(),
        columns: columns.len(),
        ..Inputs::default()
    };
    for (operand, matrix) in present(call).filter(|(it, _)| it.access != Access::Write) {
        let values = match operand.extent {
            Extent::Rows | Extent::PerColumn => {
                transpose(&probe.columns(matrix, columns)?.concat(), matrix.rows)
            }
            _ => probe.array(flat(matrix))?,
        };
        inputs.values.insert(operand.name, values);
    }
    Ok(inputs)
}

/// The outputs that have a value for each row.
fn stored_by(probe: Probe, call: Option<&Call>) -> Result<Inputs, Failure> {
    let mut stored = Inputs::default();
    for (operand, matrix) in call.into_iter().flat_map(present) {
        if operand.is_output() && operand.extent == Extent::PerRow {
            stored
                .values
                .insert(operand.name, probe.array(flat(matrix))?);
        }
    }
    Ok(stored)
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
