//! Holds a call's outputs against the claims about them.

use super::{
    expect::{Claim, Part},
    failure::Failure,
    probe::Probe,
};
use crate::{
    raw::Matrix,
    spec::{
        reference::{Approx, compare},
        tables::flat,
    },
};

/// How far amax may be from the f32 value that was rounded to FP8, in steps of f32.
const AMAX_STEPS: f64 = 2.0;

/// Checks every claim. `slack` is 0 for the library. For the baseline, which rounds between its
/// steps, it is a further relative error, of a value or of the typical value beside it.
pub fn verify(probe: Probe, claims: &[Claim], slack: f64) -> Result<(), Failure> {
    for claim in claims {
        let (place, verdict) = match claim {
            Claim::Values {
                name,
                output,
                part,
                values,
            } => {
                let (place, found) = read(probe, name, *output, part)?;
                (
                    place,
                    compare(output.dtype, &widened(values, slack), &found),
                )
            }
            Claim::Amax { amax, y } => {
                let amax = Approx::computed(probe.element(*amax, 0)?, 0.0, AMAX_STEPS);
                let verdict = compare(y.dtype, &[amax], &[probe.largest_fp8(*y)?]);
                ("the largest |y| against amax".into(), verdict)
            }
        };
        verdict.map_err(|mismatch| Failure::Wrong(format!("{place}: {mismatch}")))?;
    }
    Ok(())
}

/// A part of an output, and its name. The benchmark's data never has NaN as its right result, so
/// NaN is wrong even where a faulty earlier call made the reference expect it.
fn read(
    probe: Probe,
    name: &str,
    output: Matrix,
    part: &Part,
) -> Result<(String, Vec<f64>), Failure> {
    let (place, found) = match part {
        Part::Row(row) => (format!("{name}, row {row}"), probe.row(output, *row)?),
        Part::Column(column) => (
            format!("{name}, column {column}"),
            probe.columns(output, &[*column])?.concat(),
        ),
        Part::Elements(indices) => {
            let all = probe.array(flat(output))?;
            (
                format!("{name} at {indices:?}"),
                indices.iter().map(|&index| all[index]).collect(),
            )
        }
    };
    match found.iter().position(|value| value.is_nan()) {
        Some(index) => Err(Failure::Wrong(format!(
            "{place}: element {index} is NaN, or was not written"
        ))),
        None => Ok((place, found)),
    }
}

fn widened(values: &[Approx], slack: f64) -> Vec<Approx> {
    let typical = values.iter().map(|each| each.value.abs()).sum::<f64>() / values.len() as f64;
    let widen = |&Approx { value, error }| Approx {
        value,
        error: error + slack * (value.abs() + typical),
    };
    values.iter().map(widen).collect()
}
