//! The steps that an eager framework takes for Llama's RMSNorm and its gradients.

use crate::{
    DType, Error, Result,
    raw::{Array, Matrix, NormBackward, NormForward},
    spec::{
        tables::{as_column, as_row, flat},
        unfused::{Steps, Unfused},
    },
};
use tool_kernels::bench::unfused::{Fold, Formula::*};

/// The rows that the first stage of the weight's gradient sums into one.
const ROWS_PER_PARTIAL: usize = 128;

pub static UNFUSED: Unfused = Unfused {
    scratch: |_, rows, columns| {
        let partials = (rows.div_ceil(ROWS_PER_PARTIAL), columns);
        let shapes = [[(rows, columns); 3], [(1, rows); 3]]
            .concat()
            .into_iter()
            .chain([partials]);
        shapes
            .map(|(rows, columns)| Matrix::new(0, DType::F32, rows, columns))
            .collect()
    },
    queue: |steps, calls, scratch| {
        let gradients: &NormBackward = calls[1].as_concrete();
        let (Some(weight), Some(dweight)) = (gradients.weight, gradients.dweight) else {
            return Err(Error::invalid("weight", "the unfused baseline needs one"));
        };
        forward(
            scratch,
            steps,
            calls[0].as_concrete(),
            weight,
            gradients.rstd,
        )?;
        backward(scratch, steps, gradients, weight, dweight)
    },
    slack: 4.0,
};

fn forward(
    scratch: &[Matrix],
    steps: &Steps,
    call: &NormForward,
    weight: Array,
    rstd: Array,
) -> Result<()> {
    let [x, first, second] = [0, 1, 2].map(|index| scratch[index]);
    let mean_square = flat(scratch[3]);
    let normed = retyped(second, call.x.dtype);
    steps.map(x, Convert, &[call.x], 0.0)?;
    steps.map(first, Square, &[x], 0.0)?;
    steps.reduce_rows(mean_square, Fold::Sum, first, None, 1.0 / x.columns as f32)?;
    steps.map(as_row(rstd), InverseRoot, &[as_row(mean_square)], call.eps)?;
    steps.map(first, Multiply, &[x, as_column(rstd)], 0.0)?;
    steps.map(normed, Convert, &[first], 0.0)?;
    steps.map(call.y, Multiply, &[normed, as_row(weight)], 0.0)
}

/// Autograd's steps. The forward has left x in f32, and the normalised x in its own type.
fn backward(
    scratch: &[Matrix],
    steps: &Steps,
    call: &NormBackward,
    weight: Array,
    dweight: Array,
) -> Result<()> {
    let [x, first, second] = [0, 1, 2].map(|index| scratch[index]);
    let ([drstd, factor], partials) = ([3, 4].map(|index| flat(scratch[index])), scratch[6]);
    let [narrow_first, narrow_second] = [first, second].map(|wide| retyped(wide, call.dy.dtype));
    steps.map(narrow_first, Multiply, &[call.dy, narrow_second], 0.0)?;
    steps.sum_columns(partials, narrow_first)?;
    steps.sum_columns(as_row(dweight), partials)?;

    steps.map(narrow_second, Multiply, &[call.dy, as_row(weight)], 0.0)?;
    steps.map(first, Convert, &[narrow_second], 0.0)?;
    steps.map(second, Multiply, &[first, x], 0.0)?;
    steps.reduce_rows(drstd, Fold::Sum, second, None, 1.0)?;
    let of_rows = [as_row(drstd), as_row(call.rstd)];
    steps.map(
        as_row(factor),
        InverseRootGradient,
        &of_rows,
        -0.5 / x.columns as f32,
    )?;
    steps.map(second, Multiply, &[first, as_column(call.rstd)], 0.0)?;
    steps.map(first, Multiply, &[x, as_column(factor)], 0.0)?;
    steps.map(second, Add, &[second, first], 2.0)?;
    steps.map(call.dx, Convert, &[second], 0.0)
}

/// The start of the same memory, as a matrix of a type that is no wider.
fn retyped(matrix: Matrix, dtype: DType) -> Matrix {
    Matrix::new(matrix.address, dtype, matrix.rows, matrix.columns)
}
