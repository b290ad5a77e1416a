//! Checks of types, sizes and values, whose errors name the argument.

use super::Settings;
use rowfuse_runtime::{DType, Error, Matrix, Result};
use std::{fmt, ops::RangeInclusive};

/// The most rows, and the most columns. Kernels count both in 32 bits, and look some way ahead.
pub(super) const LIMIT: usize = 1 << 30;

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

/// It has this size, and no gap between its columns.
#[inline]
pub fn size(argument: &'static str, matrix: &Matrix, rows: usize, columns: usize) -> Result<()> {
    if (matrix.total_rows(), matrix.columns) != (rows, columns) {
        return Err(wrong_shape(
            argument,
            matrix,
            format_args!("{rows} x {columns}"),
        ));
    }
    match matrix.column_stride == 1 || columns <= 1 {
        true => Ok(()),
        false => Err(Error::invalid(argument, "its column stride must be 1")),
    }
}

#[inline(always)]
pub fn length(argument: &'static str, found: usize, expected: usize) -> Result<()> {
    match found == expected {
        true => Ok(()),
        false => Err(wrong_length(argument, found, expected)),
    }
}

pub fn at_most_rows(argument: &'static str, rows: usize) -> Result<()> {
    match rows <= LIMIT {
        true => Ok(()),
        false => Err(Error::invalid(argument, "it makes more than 2^30 rows")),
    }
}

pub fn no_batches(argument: &'static str, matrix: &Matrix) -> Result<()> {
    match matrix.flattened().batches {
        1 => Ok(()),
        _ => Err(Error::invalid(argument, "its slabs must be evenly spaced")),
    }
}

pub fn evenly_spaced(argument: &'static str, matrix: &Matrix) -> Result<()> {
    match matrix.flattened().slabs {
        1 => Ok(()),
        _ => Err(Error::invalid(argument, "its rows must be evenly spaced")),
    }
}

/// How often `part` goes into `whole`, which are counts of `unit`. Only 0 has a part of 0.
pub fn divides(argument: &'static str, part: usize, whole: usize, unit: &str) -> Result<usize> {
    match whole.is_multiple_of(part) {
        true => Ok(whole.checked_div(part).unwrap_or(0)),
        false => Err(Error::Shape {
            argument,
            expected: format!("a divisor of the {whole} {unit}"),
            found: part.to_string(),
        }),
    }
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

#[cold]
pub(super) fn wrong_shape(
    argument: &'static str,
    found: &Matrix,
    expected: fmt::Arguments,
) -> Error {
    Error::Shape {
        argument,
        expected: expected.to_string(),
        found: match found.slabs.saturating_mul(found.batches) {
            1 => format!("{} x {}", found.rows, found.columns),
            slabs => format!("{slabs} x {} x {}", found.rows, found.columns),
        },
    }
}

#[cold]
fn wrong_length(argument: &'static str, found: usize, expected: usize) -> Error {
    Error::Shape {
        argument,
        expected: format!("[{expected}]"),
        found: format!("[{found}]"),
    }
}
