//! A case: one call, described without a device.

use super::{
    Kind, PlanChoice,
    operand::{Extent, Layout, Operand, Role, Role::*, Stated, Values},
};
use crate::{DType, LaunchOptions, LossOptions, Reduction, Rounding, Schedule, raw::Matrix};
use std::{collections::BTreeMap, fmt, ops::Range};

/// The types that the kernels compute on.
pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];

/// An operation with its operands and options.
#[derive(Clone, Debug)]
pub struct Case {
    pub name: String,
    /// Fixes the random values.
    pub seed: u64,
    pub kind: Kind,
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    pub eps: f32,
    pub weight_offset: f32,
    pub rounding: Rounding,
    pub loss: LossOptions,
    pub upstream_per_row: bool,
    pub holds_unit_gradient: bool,
    /// The rows of x, when row indices pick from them.
    pub source_rows: Option<usize>,
    pub options: LaunchOptions,
    pub plan: PlanChoice,
    /// Ranges of rows that must give the same bits in a call of their own.
    pub excerpts: Vec<Range<usize>>,
    /// In an excerpt, the place of its first row in the whole.
    pub(super) first_row: usize,
    pub(super) workspace_bytes: usize,
    pub(super) operands: BTreeMap<Role, Operand>,
}

impl Case {
    /// A call with only the required operands, dense, aligned and random.
    pub fn new(kind: Kind, dtype: DType, rows: usize, columns: usize) -> Self {
        let case = Self {
            name: format!("{kind}/{dtype}/{rows}x{columns}"),
            seed: 0,
            kind,
            dtype,
            rows,
            columns,
            eps: 1e-5,
            weight_offset: 0.0,
            rounding: Rounding::Single,
            loss: LossOptions::default(),
            upstream_per_row: false,
            holds_unit_gradient: false,
            source_rows: None,
            options: LaunchOptions::default(),
            plan: PlanChoice::Default,
            excerpts: Vec::new(),
            first_row: 0,
            workspace_bytes: 0,
            operands: BTreeMap::new(),
        };
        case.with(kind.required())
    }

    /// The call as a training step makes it.
    pub fn usual(kind: Kind, dtype: DType, rows: usize, columns: usize) -> Self {
        Self::new(kind, dtype, rows, columns).with(kind.usual())
    }

    /// The call with every operand, apart from FP8 and row indices.
    pub fn full(kind: Kind, dtype: DType, rows: usize, columns: usize) -> Self {
        Self::usual(kind, dtype, rows, columns).with(kind.unusual())
    }

    /// Changes the public fields in a chain of calls.
    pub fn set(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Adds operands. The methods below add theirs too, if it is absent.
    pub fn with(self, roles: &[Role]) -> Self {
        (roles.iter()).fold(self, |case, &role| case.edit(role, |_| ()))
    }

    pub fn typed(self, role: Role, dtype: DType) -> Self {
        self.edit(role, |operand| operand.dtype = dtype)
    }

    /// Moves an operand off its alignment. The workspace moves by whole words.
    pub fn shifted(self, role: Role, elements: usize) -> Self {
        let shift = elements * if role == Workspace { 4 } else { 1 };
        self.edit(role, |operand| operand.shift = shift)
    }

    pub fn laid_out(self, role: Role, layout: Layout) -> Self {
        self.edit(role, |operand| operand.layout = layout)
    }

    /// Makes `output` the very memory of `input`.
    pub fn in_place(self, output: Role, input: Role) -> Self {
        self.beside(output, input, 0)
    }

    /// Gives `output` the type and strides of `input`, and puts it `elements` after it.
    pub fn beside(self, output: Role, input: Role, elements: usize) -> Self {
        self.with(&[input])
            .edit(output, |operand| operand.host = Some((input, elements)))
    }

    pub fn holding(self, role: Role, values: impl Into<Values>) -> Self {
        self.edit(role, |operand| operand.values = Some(values.into()))
    }

    /// States a result to six digits.
    pub fn giving(self, role: Role, values: impl Into<Values>) -> Self {
        let stated = Stated::Roughly(values.into());
        self.edit(role, |operand| operand.stated = Some(stated))
    }

    /// States a result to the last bit.
    pub fn giving_exactly(self, role: Role, values: impl Into<Values>) -> Self {
        let stated = Stated::Exactly(values.into());
        self.edit(role, |operand| operand.stated = Some(stated))
    }

    /// An FP8 output with one scale, as TransformerEngine has it.
    pub fn quantized(self, fp8: DType) -> Self {
        self.typed(Y, fp8).with(&[Scale, ScaleInv, Amax])
    }

    /// An FP8 output with a scale for each row.
    pub fn quantized_by_row(self, fp8: DType) -> Self {
        self.typed(Y, fp8).with(&[RowScaleInv])
    }

    /// Picks the rows from an x of `source_rows`.
    pub fn indexed(self, dtype: DType, source_rows: usize) -> Self {
        self.typed(RowIndices, dtype)
            .set(|case| case.source_rows = Some(source_rows))
    }

    /// Turns on label smoothing, the z-loss and the softcap.
    pub fn with_every_loss_term(mut self) -> Self {
        self.loss.label_smoothing = 0.1;
        self.loss.z_loss = 0.01;
        self.loss.softcap = Some(5.0);
        self
    }

    pub fn scheduled(self, schedule: Schedule) -> Self {
        self.set(|case| case.options.schedule = schedule)
    }

    pub fn has(&self, role: Role) -> bool {
        self.operands.contains_key(&role)
    }

    /// Whether only the gather schedule can address x.
    pub(super) fn needs_gather(&self) -> bool {
        self.has(RowIndices) || (self.has(X) && self.shape(X).column_stride != 1)
    }

    pub fn roles(&self) -> Vec<Role> {
        self.operands.keys().copied().collect()
    }

    /// The operands that are matrices, of either orientation.
    pub fn matrices(&self) -> Vec<Role> {
        let mut roles = self.roles();
        roles.retain(|&role| matches!(self.extent(role), Extent::Rows | Extent::Transposed));
        roles
    }

    pub fn is_output(&self, role: Role) -> bool {
        match role {
            Mean | Rstd => matches!(self.kind, Kind::Forward(_)),
            Lse => self.kind == Kind::CrossEntropy,
            Y | Sum | ScaleInv | RowScaleInv | Amax | Transposed => true,
            Dx | Dweight | Dbias | Loss | Gradient | BadTarget | Workspace => true,
            X | Weight | Bias | Residual | RowIndices | Scale | Dy | Dsum => false,
            Logits | Targets | ClassWeights | Upstream => false,
        }
    }

    /// An operand as a matrix at address 0.
    pub fn shape(&self, role: Role) -> Matrix {
        let (rows, columns) = match self.extent(role) {
            Extent::Rows if role == X => (self.source_rows.unwrap_or(self.rows), self.columns),
            Extent::Rows => (self.rows, self.columns),
            Extent::Transposed => (self.columns, self.rows),
            Extent::OnePerRow => (self.rows, 1),
            Extent::OnePerColumn => (1, self.columns),
            Extent::One => (1, 1),
            Extent::Workspace => (1, self.workspace_bytes),
        };
        let operand = &self.operands[&self.host(role).0];
        let dtype = match role {
            Transposed => self.operands[&Y].dtype,
            _ => operand.dtype,
        };
        operand.layout.apply(Matrix::new(0, dtype, rows, columns))
    }

    pub(super) fn extent(&self, role: Role) -> Extent {
        match role {
            X | Y | Residual | Sum | Dy | Dx | Dsum | Logits | Gradient => Extent::Rows,
            Transposed => Extent::Transposed,
            Mean | Rstd | RowIndices | RowScaleInv | Targets | Lse => Extent::OnePerRow,
            Loss if self.loss.reduction == Reduction::None => Extent::OnePerRow,
            Upstream if self.upstream_per_row => Extent::OnePerRow,
            Weight | Bias | Dweight | Dbias | ClassWeights => Extent::OnePerColumn,
            Scale | ScaleInv | Amax | Loss | Upstream | BadTarget => Extent::One,
            Workspace => Extent::Workspace,
        }
    }

    /// Whether an operand has a row, or a value, for each of the M rows.
    pub(super) fn goes_by_row(&self, role: Role) -> bool {
        matches!(self.extent(role), Extent::Rows | Extent::OnePerRow)
    }

    /// The operand that owns the memory of `role`, and the elements by which `role` lies after it.
    pub(super) fn host(&self, role: Role) -> (Role, usize) {
        self.operands[&role].host.unwrap_or((role, 0))
    }

    fn edit(mut self, role: Role, change: impl FnOnce(&mut Operand)) -> Self {
        let dtype = match role {
            X | Y | Residual | Sum | Dy | Dx | Dsum | Logits | Gradient | Transposed => self.dtype,
            Weight | Bias | Dweight | Dbias | ClassWeights => self.dtype,
            Mean | Rstd | Scale | ScaleInv | RowScaleInv | Amax => DType::F32,
            Loss | Lse | Upstream => DType::F32,
            RowIndices | Targets => DType::I64,
            BadTarget => DType::I32,
            Workspace => DType::U8,
        };
        change(self.operands.entry(role).or_insert(Operand {
            dtype,
            shift: 0,
            layout: Layout::default(),
            host: None,
            values: None,
            stated: None,
        }));
        self
    }
}

/// The options and the operands, one a line.
impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}x{}", self.kind, self.rows, self.columns)?;
        match self.kind {
            Kind::Forward(_) | Kind::Backward(_) => write!(
                formatter,
                ", eps {}, weight_offset {}, {:?} rounding",
                self.eps, self.weight_offset, self.rounding
            )?,
            _ => write!(formatter, ", {:?}", self.loss)?,
        }
        write!(formatter, "\n{:?}", self.options)?;
        for (&role, operand) in &self.operands {
            write!(formatter, "\n{role:?}: {}", self.shape(role).dtype)?;
            if let Some((host, elements)) = operand.host {
                write!(formatter, ", at {host:?} + {elements}")?;
                continue;
            }
            if operand.shift > 0 {
                write!(formatter, ", shifted by {}", operand.shift)?;
            }
            if operand.layout != Layout::default() {
                write!(formatter, ", {:?}", operand.layout)?;
            }
        }
        Ok(())
    }
}
