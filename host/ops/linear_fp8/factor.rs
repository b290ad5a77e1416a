//! A matrix in E4M3 with its scales.

use super::safe::Scaling;
use crate::ops::linear::{Argument, Extras, in_packets};
use gpu_kernels::cast_fp8::Cast;
use rowfuse_ops::{
    checks,
    product::{Matrices, Scratch},
};
use rowfuse_runtime::{DType, Matrix, Result};

#[derive(Clone, Copy)]
pub struct Factor {
    pub values: Matrix,
    pub scales: Matrix,
    pub scaling: Scaling,
    /// The two are the first of so many, which follow each other.
    pub count: Option<usize>,
}

impl Factor {
    /// That of a matrix of this size, if its values or its scales are there.
    pub fn checked(
        operands @ [values, scales]: [Argument; 2],
        scaling: Scaling,
        size: [usize; 2],
    ) -> Result<Option<Self>> {
        if operands.iter().all(|(_, it)| it.is_none()) {
            return Ok(None);
        }
        let sizes = scaling.sizes(size);
        in_packets(values, &[DType::E4M3], sizes[0])?;
        in_packets(scales, &[DType::F32], sizes[1])?;
        Ok(Some(Self {
            values: checks::present(values.0, values.1, "its scales are given")?,
            scales: checks::present(scales.0, scales.1, "its values are given")?,
            scaling,
            count: None,
        }))
    }

    /// Room for that of a matrix of this size, or for those of a stack.
    pub fn within(
        scratch: &mut Scratch,
        scaling: Scaling,
        size: [usize; 2],
        count: Option<usize>,
    ) -> Self {
        let mut first = |dtype, [rows, columns]: [usize; 2]| {
            let mut all = scratch.matrix(dtype, rows * count.unwrap_or(1), columns);
            all.rows = rows;
            all
        };
        let [values, scales] = scaling.sizes(size);
        Self {
            values: first(DType::E4M3, values),
            scales: first(DType::F32, scales),
            scaling,
            count,
        }
    }

    /// Its values as the kernels move them: two in each element of a 16-bit type.
    pub fn pairs(&self, dtype: DType) -> Matrix {
        let values = self.values.flattened();
        Matrix::new(
            values.address,
            dtype,
            values.total_rows(),
            values.columns / 2,
        )
        .with_row_stride(values.row_stride / 2)
    }

    /// # Safety
    /// It is live while a kernel has the result.
    pub unsafe fn as_cast(factor: Option<Self>) -> Result<Cast> {
        let pairs = factor.map(|it| Extras::stack(it.pairs(DType::Bf16), it.count));
        let scales = factor.map(|it| Extras::stack(it.scales, it.count));
        // SAFETY: the caller makes the same promise.
        unsafe {
            Ok(Cast {
                pairs: Matrices::output("y", pairs)?,
                scales: Matrices::output("scales", scales)?,
                is_in_blocks: factor.is_some_and(|it| it.scaling == Scaling::Blocks),
            })
        }
    }
}
