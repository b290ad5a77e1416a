//! Judges the outputs of a call.

use super::image::{Outputs, first_difference};
use crate::spec::{
    Case, Inputs, Role, Stated,
    reference::{Approx, compare, decode, round},
    transpose,
};
use anyhow::{Context, Result, bail, ensure};
use rowfuse_ops::Extent;

/// The relative error of a value that is written with six decimals.
const SIX_DIGITS: f64 = 1e-6;

/// Checks every output against the reference, and against what the case states.
pub(super) fn check_values(case: &Case, inputs: &Inputs, outputs: &Outputs) -> Result<()> {
    let expected = case.kind.expect(case, inputs);
    for (&role, bytes) in outputs {
        if case.extent(role) == Extent::Transposed {
            let (_, original) = case.kind.input_and_output();
            check_bits(
                case,
                role,
                &transpose(&outputs[original], case.columns),
                bytes,
            )
            .with_context(|| format!("against the bytes of {original}"))?;
            continue;
        }
        let dtype = case.shape(role).dtype;
        let found = decode(dtype, bytes);
        compare(dtype, expected.get(role), &found)
            .with_context(|| format!("{role} differs from the reference"))?;
        check_stated(case, role, expected.get(role), &found)
            .with_context(|| format!("{role} differs from the stated result"))?;
    }
    Ok(())
}

fn check_stated(case: &Case, role: Role, reference: &[Approx], found: &[f64]) -> Result<()> {
    let Some(stated) = &case.operands[&role].stated else {
        return Ok(());
    };
    let shape = case.shape(role);
    let (Stated::Roughly(values) | Stated::Exactly(values)) = stated;
    let is_exact = matches!(stated, Stated::Exactly(_));
    let stated = reference.iter().enumerate().map(|(at, reference)| {
        let value = values.0(at / shape.columns, at % shape.columns);
        match is_exact || !value.is_finite() {
            true => Approx::exact(value),
            false => Approx::computed(value, reference.error + SIX_DIGITS * value.abs(), 0.0),
        }
    });
    let stated: Vec<_> = stated.collect();
    compare(shape.dtype, &stated, found)?;

    // A comparison of values cannot see the sign that is left when a value underflows.
    for (at, (stated, found)) in stated.iter().zip(found).enumerate() {
        if is_exact && stated.value.abs() > 0.0 {
            let bits = round(shape.dtype, stated.value).to_bits();
            ensure!(found.to_bits() == bits, "element {at} has the wrong sign");
        }
    }
    Ok(())
}

/// Checks that two calls gave the same bits.
pub(super) fn check_same(case: &Case, first: &Outputs, second: &Outputs) -> Result<()> {
    (first.iter()).try_for_each(|(&role, bytes)| check_bits(case, role, bytes, &second[&role]))
}

pub(super) fn check_bits(case: &Case, role: Role, first: &[u8], second: &[u8]) -> Result<()> {
    let Some(byte) = first_difference(first, second) else {
        return Ok(());
    };
    let dtype = case.shape(role).dtype;
    let at = byte / dtype.size();
    let [first, second] = [first, second].map(|bytes| decode(dtype, bytes)[at]);
    bail!("element {at} of {role} is {first:e} in one and {second:e} in the other")
}
