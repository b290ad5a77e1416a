//! Checks of shapes, types and values, whose errors name the argument.

use crate::{
    DType, Error, Result,
    raw::{Array, Matrix},
};
use gpu_kernels::row::{Shape, Slabs};
use std::ops::RangeInclusive;

/// The most rows, and the most columns. Kernels count both in 32 bits, and look some way ahead.
const LIMIT: usize = 1 << 30;

pub const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::Bf16];
pub const INDICES: &[DType] = &[DType::I32, DType::I64];
pub const F32: &[DType] = &[DType::F32];

/// The shape that all the matrices of an operation share.
pub struct CommonShape(pub Shape);

impl CommonShape {
    /// Takes the size from `matrix`, which must then be passed to [`Self::matrix`] like the others.
    pub fn of(argument: &'static str, matrix: &Matrix) -> Result<Self> {
        let (rows, columns) = (matrix.total_rows(), matrix.columns);
        if rows > LIMIT || !(1..=LIMIT).contains(&columns) {
            let expected = "up to 2^30 rows of 1 to 2^30 columns".into();
            return Err(Error::Shape {
                argument,
                expected,
                found: describe(matrix),
            });
        }
        Ok(Self(Shape::new(rows as u32, columns as u32)))
    }

    pub fn rows(&self) -> usize {
        self.0.rows as usize
    }

    pub fn columns(&self) -> usize {
        self.0.columns as usize
    }

    pub fn matrix(
        &mut self,
        argument: &'static str,
        matrix: Option<Matrix>,
        dtypes: &[DType],
    ) -> Result<()> {
        let Some(matrix) = matrix else { return Ok(()) };
        dtype(argument, matrix.dtype, dtypes)?;
        let wrong = |expected| {
            Err(Error::Shape {
                argument,
                expected,
                found: describe(&matrix),
            })
        };
        if (matrix.total_rows(), matrix.columns) != (self.rows(), self.columns()) {
            return wrong(format!("{} x {}", self.rows(), self.columns()));
        }
        let matrix = matrix.flattened();
        if matrix.column_stride != 1 {
            return Err(Error::invalid(argument, "its column stride must be 1"));
        }
        match self.0.slabs.rows() as usize {
            _ if matrix.slabs == 1 => {}
            0 => self.0.slabs = Slabs::of(matrix.rows as u32),
            rows if rows != matrix.rows => {
                return wrong(format!("one slab, or slabs of {rows} rows"));
            }
            _ => {}
        }
        Ok(())
    }
}

pub fn array(
    argument: &'static str,
    array: Option<Array>,
    len: usize,
    dtypes: &[DType],
) -> Result<()> {
    let Some(array) = array else { return Ok(()) };
    dtype(argument, array.dtype, dtypes)?;
    if array.len != len {
        let [expected, found] = [len, array.len].map(|len| format!("[{len}]"));
        return Err(Error::Shape {
            argument,
            expected,
            found,
        });
    }
    Ok(())
}

pub fn dtype(argument: &'static str, found: DType, allowed: &[DType]) -> Result<()> {
    if allowed.contains(&found) {
        return Ok(());
    }
    let mut names: Vec<_> = allowed.iter().map(DType::to_string).collect();
    names.dedup();
    Err(Error::DType {
        argument,
        expected: names.join(" or "),
        found,
    })
}

/// NaN lies in no range.
pub fn value(
    argument: &'static str,
    value: f32,
    range: RangeInclusive<f32>,
    rule: &str,
) -> Result<()> {
    match range.contains(&value) {
        true => Ok(()),
        false => Err(Error::invalid(
            argument,
            format!("it is {value}, but must be {rule}"),
        )),
    }
}

pub fn finite(argument: &'static str, number: f32) -> Result<()> {
    value(argument, number, f32::MIN..=f32::MAX, "finite")
}

pub fn not_negative(argument: &'static str, number: f32) -> Result<()> {
    value(argument, number, 0.0..=f32::MAX, "finite and not negative")
}

pub fn present<T>(argument: &'static str, operand: Option<T>, reason: &'static str) -> Result<()> {
    operand.map(drop).ok_or(Error::Missing { argument, reason })
}

pub fn absent<T>(argument: &'static str, operand: Option<T>, reason: &'static str) -> Result<()> {
    operand.map_or(Ok(()), |_| Err(Error::invalid(argument, reason)))
}

fn describe(matrix: &Matrix) -> String {
    match matrix.slabs {
        1 => format!("{} x {}", matrix.rows, matrix.columns),
        slabs => format!("{slabs} x {} x {}", matrix.rows, matrix.columns),
    }
}
