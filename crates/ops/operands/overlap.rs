//! Checks of the operands' addresses: not null, aligned, and no output on top of anything else.

use super::Operand;
use arrayvec::ArrayVec;
use rowfuse_runtime::{Error, Matrix, Result};

/// The most operands that a call may have.
const CAPACITY: usize = 24;

/// The operands that have been listed so far. Each new one is checked against them.
#[derive(Default)]
pub struct Regions(ArrayVec<Region, CAPACITY>);

struct Region {
    argument: &'static str,
    is_output: bool,
    may_be_in_place: bool,
    matrix: Matrix,
    /// The addresses of the lowest byte, and past the highest. Both fit in an `i64`.
    bounds: [u64; 2],
}

impl Regions {
    /// Inputs are listed before outputs.
    #[inline(always)]
    pub fn add(&mut self, operand: &Operand, matrix: Option<Matrix>) -> Result<()> {
        let Some(matrix) = matrix else {
            return Ok(());
        };
        let (argument, is_output) = (operand.name, operand.is_output());
        let bounds = match dense_bounds(&matrix) {
            Some(bounds) => bounds,
            None if matrix.is_empty() => return Ok(()),
            None => unusual_bounds(argument, is_output, matrix)?,
        };
        let may_conflict = is_output && self.0.iter().any(|other| meet(bounds, other.bounds));
        self.0.push(Region {
            argument,
            is_output,
            may_be_in_place: operand.may_be_in_place,
            matrix,
            bounds,
        });
        match may_conflict {
            true => self.check_last(),
            false => Ok(()),
        }
    }

    fn check_last(&self) -> Result<()> {
        if let [earlier @ .., last] = self.0.as_slice()
            && let Some(other) = earlier.iter().find(|other| last.conflicts_with(other))
        {
            return Err(Error::Overlap {
                argument: last.argument,
                other: other.argument,
            });
        }
        Ok(())
    }
}

#[inline(always)]
fn meet(one: [u64; 2], other: [u64; 2]) -> bool {
    one[0] < other[1] && other[0] < one[1]
}

/// For an operand that is strided or faulty.
#[cold]
fn unusual_bounds(argument: &'static str, is_output: bool, matrix: Matrix) -> Result<[u64; 2]> {
    let bounds = bounds(argument, &matrix)?;
    if is_output && overlaps_itself(&matrix) {
        let other = argument;
        return Err(Error::Overlap { argument, other });
    }
    Ok(bounds)
}

impl Region {
    fn matrix(&self) -> Matrix {
        self.matrix.flattened()
    }

    /// `self` is an output.
    fn conflicts_with(&self, other: &Self) -> bool {
        let may_replace = self.may_be_in_place && other.may_be_in_place && !other.is_output;
        meet(self.bounds, other.bounds)
            && !(may_replace && self.matrix() == other.matrix())
            && !self.interleaves_with(other)
    }

    /// Whether, modulo one of our strides, the two keep to different stretches of memory.
    fn interleaves_with(&self, other: &Self) -> bool {
        let distance = other.bounds[0] as i64 - self.bounds[0] as i64;
        let periods = self.axes().map(|(_, stride)| stride);
        let mut periods = periods.into_iter().rev().filter(|period| *period > 0);
        periods.any(|period| {
            let gap = distance.rem_euclid(period as i64) as u64;
            self.width_modulo(period) <= gap && gap + other.width_modulo(period) <= period
        })
    }

    fn width_modulo(&self, period: u64) -> u64 {
        let widening = self
            .axes()
            .into_iter()
            .filter(|(_, stride)| stride % period != 0);
        let reach: u64 = widening.map(|(count, stride)| (count - 1) * stride).sum();
        reach + self.matrix().dtype.size() as u64
    }

    /// The count of each axis, and the length in bytes of its stride. Neither they nor their product
    /// can overflow, since the matrix has bounds.
    fn axes(&self) -> [(u64, u64); 4] {
        let matrix = self.matrix();
        let size = matrix.dtype.size() as u64;
        matrix
            .axes()
            .map(|(count, stride)| (count as u64, stride.unsigned_abs() * size))
    }
}

/// The bounds of a dense matrix that has elements and no fault.
#[inline(always)]
fn dense_bounds(matrix: &Matrix) -> Option<[u64; 2]> {
    let (low, size) = (matrix.address, matrix.dtype.size());
    if !matrix.is_dense() || low & (size as u64 - 1) != 0 {
        return None;
    }
    let bytes = matrix.rows.checked_mul(matrix.columns)?.checked_mul(size)?;
    let high = low.wrapping_add(bytes as u64);
    (0 < low && low < high && high <= i64::MAX as u64).then_some([low, high])
}

/// The bounds of any matrix that has elements.
fn bounds(argument: &'static str, matrix: &Matrix) -> Result<[u64; 2]> {
    let alignment = matrix.dtype.size();
    if matrix.address == 0 {
        return Err(Error::Null { argument });
    }
    if matrix.address & (alignment as u64 - 1) != 0 {
        return Err(Error::Misaligned {
            argument,
            alignment,
        });
    }
    match checked_bounds(matrix, alignment as i64) {
        Some([low, high]) if low > 0 => Ok([low as u64, high as u64]),
        _ => Err(Error::invalid(
            argument,
            "it reaches outside the address space",
        )),
    }
}

fn checked_bounds(matrix: &Matrix, size: i64) -> Option<[i64; 2]> {
    let start = i64::try_from(matrix.address).ok()?;
    let [lowest, highest] = matrix.extremes()?;
    let high = start.checked_add(highest.checked_add(1)?.checked_mul(size)?)?;
    Some([start + lowest.checked_mul(size)?, high])
}

/// Each axis must step over all that the shorter strides cover. The matrix must have bounds.
fn overlaps_itself(matrix: &Matrix) -> bool {
    let mut axes = matrix
        .axes()
        .map(|(count, stride)| (stride.unsigned_abs(), count as u64));
    axes.sort_unstable();
    let mut covered = 1;
    axes.into_iter()
        .filter(|(_, count)| *count > 1)
        .any(|(stride, count)| {
            let overlaps = stride < covered;
            covered += (count - 1) * stride;
            overlaps
        })
}

#[cfg(test)]
mod tests {
    use super::{Error, Matrix, Regions};
    use crate::{
        Extent::Rows,
        Types::Element,
        private::{Read, Write},
    };
    use proptest::prelude::*;
    use rowfuse_runtime::DType;
    use std::collections::HashSet;

    fn small_matrix() -> impl Strategy<Value = Matrix> {
        let strides = (-40..40i64, -12..12i64, prop_oneof![Just(1), -3..4i64]);
        let counts = (1..3usize, 1..4usize, 1..4usize);
        (500..540u64, counts, strides).prop_map(|(start, (slabs, rows, columns), strides)| {
            let matrix = Matrix::new(2 * start, DType::F16, rows, columns);
            let matrix = matrix
                .with_slabs(slabs, strides.0)
                .with_row_stride(strides.1);
            matrix.with_column_stride(strides.2)
        })
    }

    fn addresses(matrix: &Matrix) -> Vec<i64> {
        let along = |starts: Vec<i64>, (count, stride): (usize, i64)| {
            let steps = |start| (0..count as i64).map(move |index| start + 2 * index * stride);
            starts.into_iter().flat_map(steps).collect()
        };
        matrix
            .axes()
            .into_iter()
            .fold(vec![matrix.address as i64], along)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn an_accepted_output_shares_no_element(input in small_matrix(), output in small_matrix()) {
            let mut regions = Regions::default();
            regions.add(&Read(Rows, Element), Some(input)).unwrap();
            let is_accepted = regions.add(&Write(Rows, Element), Some(output)).is_ok();
            let mut used: HashSet<_> = addresses(&input).into_iter().collect();
            let is_apart = addresses(&output).into_iter().all(|address| used.insert(address));
            prop_assert!(is_apart || !is_accepted);
        }
    }

    #[test]
    fn an_operand_must_lie_in_the_address_space() {
        let x = Write(Rows, Element).named("x", true);
        let add = |matrix: Matrix| Regions::default().add(&x, Some(matrix));
        let outside = Err(Error::invalid("x", "it reaches outside the address space"));
        let matrix = |address, rows| Matrix::new(address, DType::F32, rows, 4);
        assert_eq!(add(matrix((1 << 63) - 20, 1)), Ok(()));
        assert_eq!(add(matrix((1 << 63) - 16, 1)), outside);
        assert_eq!(add(matrix(20, 2).with_row_stride(-4)), Ok(()));
        assert_eq!(add(matrix(16, 2).with_row_stride(-4)), outside);
        assert_eq!(add(matrix(16, 1 << 60)), outside);
        for stride in [i64::MIN, 1 << 62, i64::MAX] {
            assert_eq!(add(matrix(16, 1).with_row_stride(stride)), Ok(()));
            assert_eq!(add(matrix(16, 5).with_row_stride(stride)), outside);
        }
    }
}
