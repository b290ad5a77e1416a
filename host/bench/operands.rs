//! One set of a cell's buffers, and the calls that are made on it.

use super::{
    call::Call,
    cell::{Cell, Kind, Quant},
    data::{Carver, Data, flat},
};
use crate::{
    DType::{self, E4M3, F32, I64},
    Norm, Reduction,
    raw::{Array, CrossEntropy, Matrix, NormBackward, NormForward},
    timing::Layout,
};

const PARAMETER_DATA: Data = Data::Normal { deviation: 1.0 };

#[derive(Default)]
pub struct Operands {
    pub inputs: Vec<(Array, Data)>,
    /// A call that is made once and not timed: the forward that gives a backward its statistics,
    /// or the losses of the rows, against which their mean is checked.
    pub setup: Option<Call>,
    pub timed: Vec<Call>,
    /// Where the unfused loss puts its gradient, as it cannot work in place.
    pub unfused_gradient: Option<Matrix>,
}

impl Operands {
    /// The size of a set.
    pub fn layout(cell: &Cell) -> Layout {
        Builder::build(cell, 0).carver.layout
    }

    /// The set that starts at `base`.
    pub fn at(cell: &Cell, base: u64) -> Self {
        Builder::build(cell, base).operands
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.setup.iter().chain(&self.timed)
    }
}

struct Builder<'a> {
    cell: &'a Cell,
    carver: Carver,
    operands: Operands,
}

impl<'a> Builder<'a> {
    fn build(cell: &'a Cell, base: u64) -> Self {
        let (carver, operands) = (Carver::new(base), Operands::default());
        let mut builder = Self {
            cell,
            carver,
            operands,
        };
        match cell.norm() {
            Some(norm) => builder.norm(norm),
            None => builder.loss(),
        }
        builder
    }

    fn norm(&mut self, norm: Norm) {
        let forward = self.forward(norm);
        if self.cell.kind.times_forward() {
            self.operands.timed.push(Call::Forward(forward));
        } else {
            self.operands.setup = Some(Call::Forward(forward));
        }
        if let Some(rstd) = forward.rstd.filter(|_| self.cell.kind.times_backward()) {
            let backward = self.backward(&forward, rstd);
            self.operands.timed.push(Call::Backward(backward));
        }
    }

    fn forward(&mut self, norm: Norm) -> NormForward {
        let &Cell {
            dtype,
            shape,
            quant,
            recipe,
            ..
        } = self.cell;
        let (x, y) = (
            self.input_matrix(),
            self.matrix(if quant == Quant::None { dtype } else { E4M3 }),
        );
        let mut forward = NormForward::new(norm, x, y, recipe.eps);
        forward.rounding = recipe.rounding;
        forward.options.schedule = self.cell.schedule;
        if let Some(dtype) = self.cell.weight_dtype() {
            let mut parameter = || self.input(dtype, shape.columns, PARAMETER_DATA);
            forward.weight = Some(parameter());
            forward.bias = (norm == Norm::Layer).then(parameter);
        }
        if self.cell.stores_statistics() {
            let mut statistic = || self.carver.array(F32, shape.rows);
            forward.rstd = Some(statistic());
            forward.mean = (norm == Norm::Layer).then(statistic);
        }
        if self.cell.kind == Kind::AddFwd {
            forward.residual = Some(self.input_matrix());
            forward.sum = Some(self.matrix(dtype));
        }
        if quant != Quant::None {
            forward.scale = Some(self.input(F32, 1, Data::Constant(1.0)));
            forward.amax = Some(self.input(F32, 1, Data::Constant(0.0)));
            forward.scale_inv = Some(self.carver.array(F32, 1));
        }
        if quant == Quant::Fp8Transposed {
            forward.transposed = Some(self.carver.matrix(E4M3, shape.columns, shape.rows));
        }
        forward
    }

    fn backward(&mut self, forward: &NormForward, rstd: Array) -> NormBackward {
        let (dy, dx) = (self.input_matrix(), self.matrix(self.cell.dtype));
        let mut backward = NormBackward::new(forward.norm, forward.x, dy, rstd, dx);
        backward.mean = forward.mean;
        backward.weight = forward.weight;
        backward.rounding = forward.rounding;
        let mut gradient_of = |parameter: Array| self.carver.array(parameter.dtype, parameter.len);
        backward.dweight = forward.weight.map(&mut gradient_of);
        backward.dbias = forward.bias.map(gradient_of);
        backward
    }

    fn loss(&mut self) {
        let shape = self.cell.shape;
        let logits = self.input_matrix();
        let classes = shape.columns as u32;
        let targets = self.input(I64, shape.rows, Data::Targets { classes });

        let mut of_rows = CrossEntropy::new(logits, targets, self.carver.array(F32, shape.rows));
        of_rows.loss_options.reduction = Reduction::None;
        self.operands.setup = Some(Call::Loss(of_rows));

        let mut mean = CrossEntropy::new(logits, targets, self.carver.array(F32, 1));
        mean.gradient = Some(logits);
        self.operands.timed.push(Call::Loss(mean));
        self.operands.unfused_gradient =
            self.cell.has_baseline().then(|| self.matrix(logits.dtype));
    }

    fn matrix(&mut self, dtype: DType) -> Matrix {
        self.carver
            .matrix(dtype, self.cell.shape.rows, self.cell.shape.columns)
    }

    fn input_matrix(&mut self) -> Matrix {
        let matrix = self.matrix(self.cell.dtype);
        self.operands
            .inputs
            .push((flat(matrix), self.cell.recipe.data));
        matrix
    }

    fn input(&mut self, dtype: DType, len: usize, data: Data) -> Array {
        let array = self.carver.array(dtype, len);
        self.operands.inputs.push((array, data));
        array
    }
}
