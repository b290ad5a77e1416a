//! The checks of an FP8 output that has a scale for each block of columns.

use rowfuse_ops::{Problem, checks};
use rowfuse_rows::BlockScales;
use rowfuse_runtime::{Array, Error, Result};

/// The number of scales, with their padding.
pub fn count(rows: usize, columns: usize) -> usize {
    columns / BlockScales::COLUMNS * rows.next_multiple_of(BlockScales::ROW_UNIT)
}

#[inline]
pub fn describe(scales: Option<Array>, power_of_two: bool, problem: &mut Problem) -> Result<()> {
    let Some(scales) = scales else {
        return match power_of_two {
            true => Err(Error::invalid(
                "power_of_two",
                "it is only for `block_scale_inv`",
            )),
            false => Ok(()),
        };
    };
    let (rows, columns) = (problem.shape.rows as usize, problem.shape.columns as usize);
    if !columns.is_multiple_of(BlockScales::COLUMNS) {
        let reason = format!(
            "{columns} columns are not whole blocks of {}",
            BlockScales::COLUMNS
        );
        return Err(Error::invalid("block_scale_inv", reason));
    }
    checks::length("block_scale_inv", scales.len, count(rows, columns))?;
    problem.fix_columns(BlockScales::COLUMNS as u32 / problem.lanes());
    problem.distinguish([true]);
    Ok(())
}
