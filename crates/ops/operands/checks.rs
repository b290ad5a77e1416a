//! Checks of types and values, whose errors name the argument.

use super::Settings;
use rowfuse_runtime::{DType, Error, Result};
use std::ops::RangeInclusive;

#[inline(always)]
pub fn dtype(argument: &'static str, found: DType, allowed: &[DType]) -> Result<()> {
    match allowed.contains(&found) {
        true => Ok(()),
        false => Err(wrong_dtype(argument, found, allowed)),
    }
}

/// NaN lies in no range.
#[inline(always)]
pub fn value(
    argument: &'static str,
    value: f32,
    range: RangeInclusive<f32>,
    rule: &str,
) -> Result<()> {
    match range.contains(&value) {
        true => Ok(()),
        false => Err(wrong_value(argument, value, rule)),
    }
}

#[inline(always)]
pub fn finite(argument: &'static str, number: f32) -> Result<()> {
    value(argument, number, f32::MIN..=f32::MAX, "finite")
}

#[inline(always)]
pub fn not_negative(argument: &'static str, number: f32) -> Result<()> {
    value(argument, number, 0.0..=f32::MAX, "finite and not negative")
}

#[inline(always)]
pub fn present<T>(argument: &'static str, operand: Option<T>, reason: &'static str) -> Result<T> {
    operand.ok_or(Error::Missing { argument, reason })
}

#[inline(always)]
pub fn absent<T>(argument: &'static str, operand: Option<T>, reason: &'static str) -> Result<()> {
    operand.map_or(Ok(()), |_| Err(Error::invalid(argument, reason)))
}

#[doc(hidden)]
pub fn no_setting_left(settings: &Settings) -> Result<()> {
    let unknown = settings.keys().next();
    unknown.map_or(Ok(()), |name| {
        Err(Error::invalid("settings", format!("there is no `{name}`")))
    })
}

#[cold]
fn wrong_dtype(argument: &'static str, found: DType, allowed: &[DType]) -> Error {
    let mut names: Vec<_> = allowed.iter().map(DType::to_string).collect();
    names.dedup();
    Error::DType {
        argument,
        expected: names.join(" or "),
        found,
    }
}

#[cold]
fn wrong_value(argument: &'static str, value: f32, rule: &str) -> Error {
    Error::invalid(argument, format!("it is {value}, but must be {rule}"))
}
