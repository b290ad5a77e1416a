//! Checks the operands' shapes and types against their declaration, and sums them up.

use super::{
    Access, Extent, Operand, Operands,
    checks::{self, LIMIT, wrong_shape},
    cut,
    views::format,
};
use crate::Problem;
use rowfuse_rows::{Shape, Slabs};
use rowfuse_runtime::{DType, Error, Matrix, Result};

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];

/// All of the problem that follows from the declaration.
#[inline(always)]
pub fn problem_of<T: Operands>(operation: &T) -> Result<Problem> {
    let (leader, shape) = leader_and_shape(operation)?;
    let mut problem = Problem::new(T::NAME, leader.dtype, shape, operation.launch_options());
    let mut is_aligned = true;
    operation.each_operand(
        #[inline(always)]
        |operand, matrix| {
            if let Some(matrix) = &matrix {
                check(&mut problem.shape, leader.dtype, &operand, matrix)?;
                is_aligned &=
                    !cut::has_spans(&operand) || cut::is_aligned(problem.lanes() as usize, matrix);
            }
            count(&mut problem, &operand, matrix.map(|matrix| matrix.dtype));
            Ok(())
        },
    )?;
    if !is_aligned {
        cut::ragged(operation, &leader.flattened(), &mut problem);
    }
    Ok(problem)
}

#[inline(always)]
fn leader_and_shape(operation: &impl Operands) -> Result<(Matrix, Shape)> {
    let (mut leader, mut picks) = (None, None);
    operation.each_operand(
        #[inline(always)]
        |operand, matrix| {
            if operand.is_leader {
                leader = matrix.map(|matrix| (operand, matrix));
            } else if operand.indexing.is_some() {
                picks = matrix.map(|indices| (operand.name, indices.columns));
            }
            Ok(())
        },
    )?;
    let (operand, leader) = leader.expect("one required operand is declared the leader");
    let mut shape = shape_of(operand.name, &leader)?;
    checks::dtype(operand.name, leader.dtype, &FLOATS)?;
    if let (Extent::Source, Some((indices, rows))) = (operand.extent, picks) {
        if shape.rows == 0 && rows > 0 {
            return Err(Error::invalid(
                indices,
                format!("{} has no row to pick", operand.name),
            ));
        }
        shape = shape_of(indices, &Matrix::new(0, leader.dtype, rows, leader.columns))?;
    }
    Ok((leader, shape))
}

#[inline(always)]
fn shape_of(argument: &'static str, matrix: &Matrix) -> Result<Shape> {
    let (rows, columns) = (matrix.total_rows(), matrix.columns);
    if rows > LIMIT || !(1..=LIMIT).contains(&columns) {
        let expected = format_args!("up to 2^30 rows of 1 to 2^30 columns");
        return Err(wrong_shape(argument, matrix, expected));
    }
    Ok(Shape::new(rows as u32, columns as u32))
}

/// The first operand with several slabs gives `shape` its slabs.
#[inline(always)]
fn check(shape: &mut Shape, element: DType, operand: &Operand, matrix: &Matrix) -> Result<()> {
    if operand.extent != Extent::Workspace {
        checks::dtype(operand.name, matrix.dtype, &operand.types.allowed(element))?;
    }
    let (rows, columns) = (shape.rows as usize, shape.columns as usize);
    let len = match operand.extent {
        Extent::Rows if matrix.is_dense() && (matrix.rows, matrix.columns) == (rows, columns) => {
            return Ok(());
        }
        Extent::Rows if operand.may_be_nested => {
            return checks::size(operand.name, matrix, rows, columns);
        }
        Extent::Rows if operand.may_skip_columns => {
            return strided(shape, operand.name, &matrix.with_column_stride(1));
        }
        Extent::Rows => return strided(shape, operand.name, matrix),
        Extent::Transposed => return transposed(shape, operand.name, matrix),
        Extent::Source => return checks::no_batches(operand.name, matrix),
        Extent::Table | Extent::List | Extent::Workspace => return Ok(()),
        Extent::PerRow => rows,
        Extent::PerColumn => columns,
        Extent::One => 1,
    };
    checks::length(operand.name, matrix.columns, len)
}

/// For a matrix that is strided or faulty.
#[cold]
fn strided(shape: &mut Shape, argument: &'static str, matrix: &Matrix) -> Result<()> {
    let (rows, columns) = (shape.rows as usize, shape.columns as usize);
    checks::size(argument, matrix, rows, columns)?;
    checks::no_batches(argument, matrix)?;
    let flat = matrix.flattened();
    match shape.slabs.rows() as usize {
        _ if flat.slabs == 1 => {}
        0 => shape.slabs = Slabs::of(flat.rows as u32),
        rows if rows != flat.rows => {
            let expected = format_args!("one slab, or slabs of {rows} rows");
            return Err(wrong_shape(argument, matrix, expected));
        }
        _ => {}
    }
    Ok(())
}

fn transposed(shape: &Shape, argument: &'static str, matrix: &Matrix) -> Result<()> {
    checks::size(
        argument,
        matrix,
        shape.columns as usize,
        shape.rows as usize,
    )?;
    checks::evenly_spaced(argument, matrix)
}

/// Notes an operand's format, and gives an input room for its stash.
#[inline(always)]
fn count(problem: &mut Problem, operand: &Operand, dtype: Option<DType>) {
    let format = format(problem.dtype, dtype);
    match (operand.extent, operand.access) {
        (Extent::Rows | Extent::Source, Access::Read) => problem.staged_slots += format.slots(),
        (Extent::PerColumn, Access::Read) => problem.kept_slots += format.slots(),
        (Extent::PerRow | Extent::One | Extent::List | Extent::Workspace, _) => return,
        _ => {}
    }
    problem.formats = problem.formats << 3 | format as u64;
}
