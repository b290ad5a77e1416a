//! Checks of the operands' addresses: not null, aligned, and no output on top of anything else.

use crate::{
    DType, Error, Result,
    raw::{Array, Matrix},
};

/// As many as the operation with the most operands has.
const CAPACITY: usize = 14;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Input,
    /// An input whose every element is read by the thread that writes the same row and column of
    /// the outputs, so that one of them may take its place.
    Replaceable,
    Output,
    /// An output that may be the very same memory as a replaceable input.
    Replacing,
}

/// The operands that have been listed so far. Each new one is checked against them.
#[derive(Default)]
pub struct Regions {
    listed: [Option<Region>; CAPACITY],
    count: usize,
}

#[derive(Clone, Copy)]
struct Region {
    argument: &'static str,
    role: Role,
    matrix: Matrix,
    /// The addresses of the lowest byte, and past the highest.
    bounds: [u64; 2],
}

impl Regions {
    pub fn add(
        &mut self,
        argument: &'static str,
        role: Role,
        operand: Option<impl Into<Matrix>>,
    ) -> Result<()> {
        let Some(matrix) = operand.map(|operand| operand.into().flattened()) else {
            return Ok(());
        };
        if matrix.total_rows() == 0 || matrix.columns == 0 {
            return Ok(());
        }
        let region = Region::new(argument, role, matrix)?;
        if region.is_output() && region.overlaps_itself() {
            return Err(Error::Overlap {
                argument,
                other: argument,
            });
        }
        let mut listed = self.listed[..self.count].iter().flatten();
        if let Some(other) = listed.find(|other| region.conflicts_with(other)) {
            return Err(Error::Overlap {
                argument,
                other: other.argument,
            });
        }
        self.listed[self.count] = Some(region);
        self.count += 1;
        Ok(())
    }

    /// Lists the first `bytes` of the workspace, which is all that the kernels touch.
    pub fn workspace(&mut self, workspace: Option<Array>, bytes: usize) -> Result<()> {
        let used = workspace.map(|array| Array::new(array.address, DType::F32, bytes / 4));
        self.add("workspace", Role::Output, used)
    }
}

impl Region {
    fn new(argument: &'static str, role: Role, matrix: Matrix) -> Result<Self> {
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
        let start = i128::from(matrix.address);
        let (mut low, mut high) = (start, start + alignment as i128);
        for (count, stride) in axes(&matrix) {
            let reach = (count - 1) * stride;
            (low, high) = (low + reach.min(0), high + reach.max(0));
        }
        if low <= 0 || high > i64::MAX.into() {
            return Err(Error::invalid(
                argument,
                "it reaches outside the address space",
            ));
        }
        Ok(Self {
            argument,
            role,
            matrix,
            bounds: [low as u64, high as u64],
        })
    }

    fn is_output(&self) -> bool {
        matches!(self.role, Role::Output | Role::Replacing)
    }

    /// Each axis must step over all that the shorter strides cover.
    fn overlaps_itself(&self) -> bool {
        let mut axes = axes(&self.matrix).map(|(count, stride)| (stride.abs(), count));
        axes.sort_unstable();
        let mut covered = self.matrix.dtype.size() as i128;
        axes.into_iter()
            .filter(|(_, count)| *count > 1)
            .any(|(stride, count)| {
                let overlaps = stride < covered;
                covered += (count - 1) * stride;
                overlaps
            })
    }

    /// Inputs are listed before the outputs that may replace them.
    fn conflicts_with(&self, other: &Self) -> bool {
        let apart = self.bounds[1] <= other.bounds[0] || other.bounds[1] <= self.bounds[0];
        let in_place = || {
            (self.role, other.role) == (Role::Replacing, Role::Replaceable)
                && self.matrix == other.matrix
        };
        !apart
            && (self.is_output() || other.is_output())
            && !in_place()
            && !self.interleaves_with(other)
    }

    /// Whether, modulo one of our strides, the two keep to different stretches of memory.
    fn interleaves_with(&self, other: &Self) -> bool {
        let periods = axes(&self.matrix).map(|(_, stride)| stride.abs());
        periods
            .into_iter()
            .filter(|period| *period > 0)
            .any(|period| {
                let gap =
                    (i128::from(other.bounds[0]) - i128::from(self.bounds[0])).rem_euclid(period);
                self.width_modulo(period) <= gap && gap + other.width_modulo(period) <= period
            })
    }

    fn width_modulo(&self, period: i128) -> i128 {
        let widening = axes(&self.matrix)
            .into_iter()
            .filter(|(_, stride)| stride % period != 0);
        let reach: i128 = widening
            .map(|(count, stride)| (count - 1) * stride.abs())
            .sum();
        reach + self.matrix.dtype.size() as i128
    }
}

/// The count, and the stride in bytes, of the slabs, rows and columns.
fn axes(matrix: &Matrix) -> [(i128, i128); 3] {
    let axes = [
        (matrix.slabs, matrix.slab_stride),
        (matrix.rows, matrix.row_stride),
        (matrix.columns, matrix.column_stride),
    ];
    axes.map(|(count, stride)| {
        (
            count as i128,
            i128::from(stride) * matrix.dtype.size() as i128,
        )
    })
}
