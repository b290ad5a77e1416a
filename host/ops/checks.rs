//! Checks of shapes, types and values, whose errors name the argument.

use crate::{
    DType, Error, Result,
    raw::{Array, Matrix},
};
use gpu_kernels::row::{Shape, Slabs};
use std::{fmt, ops::RangeInclusive};

/// The most rows, and the most columns. Kernels count both in 32 bits, and look some way ahead.
const LIMIT: usize = 1 << 30;

pub const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::Bf16];
pub const INDICES: &[DType] = &[DType::I32, DType::I64];
pub const F32: &[DType] = &[DType::F32];

/// The shape that all the matrices of an operation share.
pub struct CommonShape(pub Shape);

impl CommonShape {
    /// Takes the size from `matrix`, which must then be passed to [`Self::matrix`] like the others.
    #[inline(always)]
    pub fn of(argument: &'static str, matrix: &Matrix) -> Result<Self> {
        let (rows, columns) = (matrix.total_rows(), matrix.columns);
        if rows > LIMIT || !(1..=LIMIT).contains(&columns) {
            let expected = format_args!("up to 2^30 rows of 1 to 2^30 columns");
            return Err(wrong_shape(argument, matrix, expected));
        }
        Ok(Self(Shape::new(rows as u32, columns as u32)))
    }

    pub fn rows(&self) -> usize {
        self.0.rows as usize
    }

    pub fn columns(&self) -> usize {
        self.0.columns as usize
    }

    #[inline(always)]
    pub fn matrix(
        &mut self,
        argument: &'static str,
        matrix: Option<&Matrix>,
        dtypes: &[DType],
    ) -> Result<()> {
        let Some(matrix) = matrix else { return Ok(()) };
        dtype(argument, matrix.dtype, dtypes)?;
        if matrix.is_dense() && (matrix.rows, matrix.columns) == (self.rows(), self.columns()) {
            return Ok(());
        }
        self.unusual_matrix(argument, matrix)
    }

    /// For one that is strided or faulty.
    #[cold]
    fn unusual_matrix(&mut self, argument: &'static str, matrix: &Matrix) -> Result<()> {
        if (matrix.total_rows(), matrix.columns) != (self.rows(), self.columns()) {
            return Err(wrong_shape(
                argument,
                matrix,
                format_args!("{} x {}", self.rows(), self.columns()),
            ));
        }
        let flat = matrix.flattened();
        if flat.column_stride != 1 {
            return Err(Error::invalid(argument, "its column stride must be 1"));
        }
        match self.0.slabs.rows() as usize {
            _ if flat.slabs == 1 => {}
            0 => self.0.slabs = Slabs::of(flat.rows as u32),
            rows if rows != flat.rows => {
                let expected = format_args!("one slab, or slabs of {rows} rows");
                return Err(wrong_shape(argument, matrix, expected));
            }
            _ => {}
        }
        Ok(())
    }
}

#[inline(always)]
pub fn array(
    argument: &'static str,
    array: Option<Array>,
    len: usize,
    dtypes: &[DType],
) -> Result<()> {
    let Some(array) = array else { return Ok(()) };
    dtype(argument, array.dtype, dtypes)?;
    if array.len != len {
        return Err(wrong_length(argument, array.len, len));
    }
    Ok(())
}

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
pub fn present<T>(argument: &'static str, operand: Option<T>, reason: &'static str) -> Result<()> {
    operand.map(drop).ok_or(Error::Missing { argument, reason })
}

#[inline(always)]
pub fn absent<T>(argument: &'static str, operand: Option<T>, reason: &'static str) -> Result<()> {
    operand.map_or(Ok(()), |_| Err(Error::invalid(argument, reason)))
}

#[cold]
fn wrong_shape(argument: &'static str, found: &Matrix, expected: fmt::Arguments) -> Error {
    Error::Shape {
        argument,
        expected: expected.to_string(),
        found: match found.slabs {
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
