//! A case: one call, described without a device.

use super::{
    Call, Kind, PlanChoice, Routes,
    operand::{Operand, Role, Stated, Strides, Values},
};
use rowfuse_ops::{Extent, LaunchOptions, Operands, Schedule};
use rowfuse_runtime::{Array, DType, Matrix};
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
    /// The rows of the input, when indices pick from them.
    pub source_rows: Option<usize>,
    pub options: LaunchOptions,
    pub plan: PlanChoice,
    /// Ranges of rows that must give the same bits in a call of their own.
    pub excerpts: Vec<Range<usize>>,
    /// In an excerpt, the place of its first row in the whole.
    pub first_row: usize,
    pub workspace_bytes: usize,
    /// Known once it is planned. A head rounds its logits on other cards.
    pub is_on_hopper: bool,
    pub operands: BTreeMap<Role, Operand>,
    /// Holds the settings, and a placeholder for each operand.
    pub(super) template: Call,
}

impl Case {
    /// Stands for an operand that has no place yet.
    pub const PLACEHOLDER: Matrix = Matrix::new(0, DType::F32, 1, 1);

    /// The same for an array.
    pub const ARRAY: Array = Array::new(0, DType::F32, 1);

    /// A call with only the required operands, dense, aligned and random.
    pub fn new(kind: Kind, dtype: DType, rows: usize, columns: usize) -> Self {
        let case = Self {
            name: format!("{kind}/{dtype}/{rows}x{columns}"),
            seed: 0,
            kind,
            dtype,
            rows,
            columns,
            source_rows: None,
            options: LaunchOptions::default(),
            plan: PlanChoice::Default,
            excerpts: Vec::new(),
            first_row: 0,
            workspace_bytes: 0,
            is_on_hopper: false,
            operands: BTreeMap::new(),
            template: kind.blank(),
        };
        case.with(&kind.required())
    }

    /// The call as a training step makes it.
    pub fn usual(kind: Kind, dtype: DType, rows: usize, columns: usize) -> Self {
        Self::new(kind, dtype, rows, columns).with(kind.roles().usual)
    }

    /// The call with its unusual operands too.
    pub fn full(kind: Kind, dtype: DType, rows: usize, columns: usize) -> Self {
        Self::usual(kind, dtype, rows, columns).with(kind.roles().unusual)
    }

    /// Changes the public fields in a chain of calls.
    pub fn set(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Changes the operation's settings.
    pub fn setting<K: Operands>(mut self, change: impl FnOnce(&mut K)) -> Self {
        change(self.template.as_concrete_mut());
        self
    }

    /// The operation, for its settings alone.
    pub fn settings<K: Operands>(&self) -> &K {
        self.template.as_concrete()
    }

    /// Adds operands. The methods below add theirs too, if it is absent.
    pub fn with(self, roles: &[Role]) -> Self {
        (roles.iter()).fold(self, |case, &role| case.edit(role, |_| ()))
    }

    pub fn without(mut self, role: Role) -> Self {
        if self.operands.remove(role).is_some() {
            let (index, _) = self.declaration(role);
            self.template.remove_operand(index);
        }
        self
    }

    /// Gives an operand another size than the operation's usual one.
    pub fn sized(self, role: Role, rows: usize, columns: usize) -> Self {
        self.edit(role, |operand| operand.size = Some((rows, columns)))
    }

    pub fn typed(self, role: Role, dtype: DType) -> Self {
        self.edit(role, |operand| operand.dtype = dtype)
    }

    /// Moves an operand off its alignment. The workspace moves by whole words.
    pub fn shifted(self, role: Role, elements: usize) -> Self {
        let is_workspace = self.extent(role) == Extent::Workspace;
        let shift = elements * if is_workspace { 4 } else { 1 };
        self.edit(role, |operand| operand.shift = shift)
    }

    pub fn laid_out(self, role: Role, strides: Strides) -> Self {
        self.edit(role, |operand| operand.strides = strides)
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

    /// Gives a value for each row to an operand that may have that or one value.
    pub fn per_row(mut self, role: Role) -> Self {
        let several = Matrix::new(0, DType::F32, 2, 1);
        let (index, _) = self.declaration(role);
        self.template.put_operand(index, several);
        self.with(&[role])
    }

    pub fn scheduled(self, schedule: Schedule) -> Self {
        self.set(|case| case.options.schedule = schedule)
    }

    pub fn has(&self, role: Role) -> bool {
        self.operands.contains_key(role)
    }

    /// Whether only the gather schedule can address the input.
    pub fn needs_gather(&self) -> bool {
        let (input, _) = self.kind.input_and_output();
        self.kind.routes() == Routes::Scheduled
            && (self.extent(input) == Extent::Source || self.shape(input).column_stride != 1)
    }

    /// In the order of the declaration.
    pub fn roles(&self) -> Vec<Role> {
        let names = self.template.operands().into_iter().map(|(it, _)| it.name);
        names.filter(|role| self.has(role)).collect()
    }

    /// The operands that are matrices, of either orientation.
    pub fn matrices(&self) -> Vec<Role> {
        use Extent::*;
        let mut roles = self.roles();
        roles.retain(|role| matches!(self.extent(role), Rows | Source | Transposed | Table));
        roles
    }

    /// The place of an operand among the operation's, and what the operation says of it.
    pub fn declaration(&self, role: Role) -> (usize, rowfuse_ops::Operand) {
        let operands = self.template.operands().into_iter().map(|(it, _)| it);
        let found = operands.enumerate().find(|(_, it)| it.name == role);
        found.unwrap_or_else(|| panic!("{} has no operand `{role}`", self.kind))
    }

    pub fn is_output(&self, role: Role) -> bool {
        self.declaration(role).1.is_output()
    }

    pub fn extent(&self, role: Role) -> Extent {
        self.declaration(role).1.extent
    }

    /// An operand as a matrix at address 0.
    pub fn shape(&self, role: Role) -> Matrix {
        let operand = &self.operands[self.host(role).0];
        let mut dtype = operand.dtype;
        let (rows, columns) = match self.extent(role) {
            _ if let Some(size) = operand.size => size,
            Extent::Rows => (self.rows, self.columns),
            Extent::Source => (self.source_rows.unwrap_or(self.rows), self.columns),
            Extent::Transposed => {
                dtype = self.operands[self.kind.input_and_output().1].dtype;
                (self.columns, self.rows)
            }
            Extent::PerRow => (self.rows, 1),
            Extent::PerColumn => (1, self.columns),
            Extent::One => (1, 1),
            Extent::Table | Extent::List => self.kind.size_of(self, role),
            Extent::Workspace => (1, self.workspace_bytes),
            other => unimplemented!("a case cannot size {other:?}"),
        };
        operand.strides.apply(Matrix::new(0, dtype, rows, columns))
    }

    /// Whether an operand has a row, or a value, for each of the M rows.
    pub fn goes_by_row(&self, role: Role) -> bool {
        matches!(self.extent(role), Extent::Rows | Extent::PerRow)
    }

    /// The operand that owns the memory of `role`, and the elements by which `role` lies after it.
    pub fn host(&self, role: Role) -> (Role, usize) {
        self.operands[role].host.unwrap_or((role, 0))
    }

    fn edit(mut self, role: Role, change: impl FnOnce(&mut Operand)) -> Self {
        let (index, declared) = self.declaration(role);
        if self.template.operands()[index].1.is_none() {
            self.template.put_operand(index, Self::PLACEHOLDER);
        }
        change(self.operands.entry(role).or_insert(Operand {
            dtype: declared.types.allowed(self.dtype)[0],
            size: None,
            shift: 0,
            strides: Strides::default(),
            host: None,
            values: None,
            stated: None,
        }));
        self
    }
}

/// The operation with its settings, then the operands, one a line.
impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", self.unplaced())?;
        for (&role, operand) in &self.operands {
            write!(formatter, "\n{role}: {}", self.shape(role).dtype)?;
            if let Some((host, elements)) = operand.host {
                write!(formatter, ", at {host} + {elements}")?;
                continue;
            }
            if operand.shift > 0 {
                write!(formatter, ", shifted by {}", operand.shift)?;
            }
            if operand.strides != Strides::default() {
                write!(formatter, ", {:?}", operand.strides)?;
            }
        }
        Ok(())
    }
}
