//! The unfused baseline: the steps that an eager framework takes for Llama's RMSNorm and for
//! cross-entropy, each a kernel of its own. It reads and writes the operands of the fused calls.

mod step;

use super::{
    call::Call,
    cell::{Cell, Kind},
    data::{Carver, as_column, as_row, flat},
    expect::Claim,
    failure::Failure,
    stopwatch::Timed,
    verify::verify,
    workload::Workload,
};
use crate::{
    DType, Error, Result, Stream, bf16, f16,
    raw::{Array, CrossEntropy, Matrix, NormBackward, NormForward},
    timing::Pool,
};
use gpu_kernels::bench::unfused::{Fold, Formula::*};
use step::Steps;

/// The rows that the first stage of the weight's gradient sums into one.
const ROWS_PER_PARTIAL: usize = 128;

/// The error that rounding between steps may add, in units of the type's epsilon. The loss rounds
/// log-probabilities of up to 32 in magnitude, which changes a probability by up to 8 units.
const NORM_SLACK: f64 = 4.0;
const LOSS_SLACK: f64 = 16.0;

pub struct Baseline<'a> {
    cell: &'a Cell,
    workload: &'a Workload,
    scratch: Scratch,
    _scratch_memory: Pool,
    scratch_bytes: usize,
}

/// The intermediate values. A buffer is used again once its value is dead, and all the calls share
/// them, as under a caching allocator. So their size is the peak.
struct Scratch {
    matrices: Vec<Matrix>,
    vectors: [Array; 3],
    partials: Matrix,
}

impl Scratch {
    fn carve(carver: &mut Carver, cell: &Cell) -> Self {
        let (rows, columns) = (cell.shape.rows, cell.shape.columns);
        let (count, dtype, partials) = match cell.kind {
            Kind::Ce => (2, cell.dtype, 0),
            _ => (3, DType::F32, rows.div_ceil(ROWS_PER_PARTIAL)),
        };
        Self {
            matrices: (0..count)
                .map(|_| carver.matrix(dtype, rows, columns))
                .collect(),
            vectors: [(); 3].map(|()| carver.array(DType::F32, rows)),
            partials: carver.matrix(DType::F32, partials, columns),
        }
    }
}

impl<'a> Baseline<'a> {
    pub fn new(stream: &Stream, cell: &'a Cell, workload: &'a Workload) -> Result<Self> {
        let mut measured = Carver::new(0);
        Scratch::carve(&mut measured, cell);
        let memory = Pool::new(stream.device(), measured.layout, 1)?;
        Ok(Self {
            cell,
            workload,
            scratch: Scratch::carve(&mut Carver::new(memory.base(0)), cell),
            _scratch_memory: memory,
            scratch_bytes: measured.layout.bytes(),
        })
    }

    /// The peak memory beyond the inputs and outputs of the fused calls.
    pub fn extra_bytes(&self) -> usize {
        let set = self.workload.set(0);
        let own_output = match set.timed[..] {
            [_, Call::Backward(backward)] => Some(backward.rstd),
            _ => set.unfused_gradient.map(flat),
        };
        self.scratch_bytes + own_output.map_or(0, |array| array.len * array.dtype.size())
    }

    /// Runs the first set, and checks it against the claims about the fused calls.
    pub fn check(&self, stream: &Stream, mut claims: Vec<Claim>) -> Result<(), Failure> {
        let mut slack = NORM_SLACK;
        if let Some(gradient) = self.workload.set(0).unfused_gradient {
            slack = LOSS_SLACK;
            for claim in &mut claims {
                if let Claim::Values {
                    name: "gradient",
                    output,
                    ..
                } = claim
                {
                    *output = gradient;
                }
            }
        }
        self.launch(stream, 0)?;
        verify(
            self.workload.probe(stream),
            &claims,
            slack * epsilon(self.cell.dtype),
        )
    }

    fn norm_forward(
        &self,
        steps: &Steps,
        call: &NormForward,
        weight: Array,
        rstd: Array,
    ) -> Result<()> {
        let [x, first, second] = [0, 1, 2].map(|index| self.scratch.matrices[index]);
        let mean_square = self.scratch.vectors[0];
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
    fn norm_backward(
        &self,
        steps: &Steps,
        call: &NormBackward,
        weight: Array,
        dweight: Array,
    ) -> Result<()> {
        let [x, first, second] = [0, 1, 2].map(|index| self.scratch.matrices[index]);
        let [drstd, factor, _] = self.scratch.vectors;
        let [narrow_first, narrow_second] =
            [first, second].map(|wide| retyped(wide, call.dy.dtype));
        steps.map(narrow_first, Multiply, &[call.dy, narrow_second], 0.0)?;
        steps.sum_columns(self.scratch.partials, narrow_first)?;
        steps.sum_columns(as_row(dweight), self.scratch.partials)?;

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

    /// A log-softmax and a negative log-likelihood, then the gradient of each.
    fn loss(&self, steps: &Steps, call: &CrossEntropy, gradient: Matrix) -> Result<()> {
        let [log_probabilities, upstream] = [0, 1].map(|index| self.scratch.matrices[index]);
        let [largest, total, losses] = self.scratch.vectors;
        steps.reduce_rows(largest, Fold::Max, call.logits, None, 1.0)?;
        steps.reduce_rows(total, Fold::SumOfExp, call.logits, Some(largest), 1.0)?;
        let inputs = [call.logits, as_column(largest), as_column(total)];
        steps.map(log_probabilities, LogSoftmax, &inputs, 0.0)?;

        // With no input, this fills with zeros.
        steps.map(upstream, Convert, &[], 0.0)?;
        steps.likelihood(losses, upstream, log_probabilities, call.targets)?;
        steps.reduce_rows(
            call.loss,
            Fold::Sum,
            as_row(losses),
            None,
            1.0 / losses.len as f32,
        )?;

        steps.reduce_rows(total, Fold::Sum, upstream, None, 1.0)?;
        let inputs = [upstream, log_probabilities, as_column(total)];
        steps.map(gradient, LogSoftmaxGradient, &inputs, 0.0)
    }
}

impl Timed for Baseline<'_> {
    fn sets(&self) -> usize {
        self.workload.sets()
    }

    fn launch(&self, stream: &Stream, set: usize) -> Result<()> {
        // SAFETY: the operands are the workload's and the scratch, and each step keeps them apart.
        let steps = unsafe { Steps::new(stream, self.cell.dtype) };
        let set = self.workload.set(set);
        match (&set.timed[..], set.unfused_gradient) {
            ([Call::Loss(loss)], Some(gradient)) => self.loss(&steps, loss, gradient),
            ([Call::Forward(forward), Call::Backward(backward)], _)
                if let (Some(weight), Some(dweight)) = (backward.weight, backward.dweight) =>
            {
                self.norm_forward(&steps, forward, weight, backward.rstd)?;
                self.norm_backward(&steps, backward, weight, dweight)
            }
            _ => Err(Error::invalid("kind", "it has no unfused baseline")),
        }
    }
}

/// The start of the same memory, as a matrix of a type that is no wider.
fn retyped(matrix: Matrix, dtype: DType) -> Matrix {
    Matrix::new(matrix.address, dtype, matrix.rows, matrix.columns)
}

fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::Bf16 => bf16::EPSILON.into(),
        DType::F16 => f16::EPSILON.into(),
        _ => f32::EPSILON.into(),
    }
}
