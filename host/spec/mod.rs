//! What `check` and `bench` know of an operation: its reference, its cases and its benchmarks.
//!
//! Most follows from the operation's declaration. A [`Spec`] in the operation's folder adds the rest.

pub mod benchmark;
mod call;
mod case;
mod dice;
mod expected;
mod inputs;
mod operand;
mod plan_choice;
pub mod reference;
mod table;
pub mod tables;
pub mod unfused;

pub use call::Call;
pub use case::{Case, FLOATS};
pub use dice::Dice;
pub use expected::{Expected, Total, transpose};
pub use inputs::{Inputs, seed_from};
pub use operand::{Role, Stated, Strides, Values, reach, row_offset};
pub use plan_choice::PlanChoice;
pub use table::{ALIGNED, RAGGED, Size, Table};

use benchmark::Benchmark;
use rowfuse_ops::{Access, Extent, Operand, Types};
use rowfuse_runtime::DType;
use std::fmt;

/// An operation under test, with the settings that make it another function, as a norm's kind does.
pub type Kind = &'static dyn Spec;

/// The first three methods give an operation the whole table of shapes, layouts and plans, random
/// cases and the proofs.
pub trait Spec: Sync {
    /// As the names of cases have it.
    fn name(&self) -> &'static str;

    /// The operation with its usual settings. Its required operands are [`Case::PLACEHOLDER`].
    fn blank(&self) -> Call;

    /// The reference: every output, for the rows of `inputs`. A result for each column may depend
    /// on the other columns only through inputs that have one value for each row.
    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected;

    /// A product is not: it gets only its own cases, and the proofs of graphs and threads.
    fn is_by_rows(&self) -> bool {
        true
    }

    /// Other cards refuse it, so they skip its cases and proofs.
    fn needs_hopper(&self) -> bool {
        false
    }

    /// What its number of columns must be a multiple of.
    fn column_multiple(&self) -> usize {
        1
    }

    fn roles(&self) -> Roles {
        Roles::default()
    }

    fn routes(&self) -> Routes {
        Routes::Plain
    }

    /// The rows and columns of a table or a list, unless the case [gives](Case::sized) them.
    fn size_of(&self, _: &Case, role: Role) -> (usize, usize) {
        panic!("{} has no size for `{role}`", self.name())
    }

    /// Makes a case legal after one operand's type was changed, where others must follow it.
    fn mend(&self, case: Case) -> Case {
        case
    }

    /// Replaces the random values of inputs that follow from others, as a backward's statistics do.
    fn derive_inputs(&self, _: &Case, _: &mut Inputs) {}

    /// The centre and spread of a row of an input, where the usual ones would not do.
    fn draw(&self, _: Role, _: &mut Dice) -> Option<(f64, f64)> {
        None
    }

    /// Adds the cases that are the operation's own.
    fn cases(&'static self, _: &mut Table) {}

    /// Gives a random case random settings, unless it is to be plain, and mends what its random
    /// choice of operands lacks.
    fn randomise(&self, case: Case, _: &mut Dice, _is_plain: bool) -> Case {
        case
    }

    /// Turns on every setting that adds a pass or a term.
    fn with_every_term(&self, case: Case) -> Case {
        case
    }

    /// Turns off what makes one row's results depend on the other rows.
    fn row_by_row(&self, case: Case) -> Case {
        case
    }

    /// Calls that launch other kernels than the usual one does, and their names.
    fn side_calls(&self, _usual: &Case) -> Vec<(&'static str, Case)> {
        Vec::new()
    }

    /// Calls like `usual` whose results more rows of zeros do not change. Such a row gives zeros.
    fn among_zeros(&self, usual: Case) -> Vec<Case> {
        vec![usual]
    }

    /// How to check an output of one value, when the reference has seen only some rows. `earlier`
    /// holds what the benchmark's setup stored for each row.
    fn total(&self, _: Role, _: &Case, _: &Inputs, _earlier: &Inputs) -> Total {
        Total::SameOnAnyRows
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        &[]
    }
}

/// The optional operands, by how often a call has them.
#[derive(Default)]
pub struct Roles {
    /// What this kind must have, though the declaration does not require it.
    pub needed: &'static [Role],
    /// What a training step adds.
    pub usual: &'static [Role],
    /// What can be added to those, without changing what the others mean.
    pub unusual: &'static [Role],
}

/// The families of plans that an operation has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routes {
    Plain,
    /// It obeys [`LaunchOptions::schedule`](rowfuse_ops::LaunchOptions).
    Scheduled,
    /// It sums down the columns.
    Summing,
}

impl dyn Spec {
    fn declared(&self, is_wanted: impl Fn(&Operand) -> bool) -> Vec<Role> {
        let operands = self.blank().operands().into_iter().map(|(it, _)| it);
        operands.filter(is_wanted).map(|it| it.name).collect()
    }

    fn required(&self) -> Vec<Role> {
        let declared = self.declared(|it| it.is_required || it.extent == Extent::Workspace);
        [&declared, self.roles().needed].concat()
    }

    /// The input that leads, and the first matrix that is written. With none, the first input or output.
    pub fn input_and_output(&self) -> (Role, Role) {
        let matrices = self.declared(|it| it.is_output() && it.extent == Extent::Rows);
        let outputs = [matrices, self.declared(Operand::is_output)].concat();
        let inputs = [
            self.declared(|it| it.is_leader && !it.is_output()),
            self.declared(|it| !it.is_output()),
        ];
        (inputs.concat()[0], outputs[0])
    }

    /// The operands that may be f32 when the element type is narrower.
    pub fn may_be_f32(&self) -> Vec<Role> {
        self.declared(|it| it.types == Types::ElementOrF32)
    }

    /// Each output that may be the very memory of an input, with that input.
    pub fn may_be_in_place(&self) -> Vec<(Role, Role)> {
        let [outputs, inputs] = [Access::Write, Access::Read]
            .map(|access| self.declared(|it| it.may_be_in_place && it.access == access));
        let pairs = |output| inputs.iter().map(move |&input| (output, input));
        outputs.into_iter().flat_map(pairs).collect()
    }

    /// The usual call in bf16, and its side calls, each with a name.
    pub fn every_kernel(&'static self, rows: usize, columns: usize) -> Vec<(&'static str, Case)> {
        let columns = columns.next_multiple_of(self.column_multiple());
        let usual = Case::usual(self, DType::Bf16, rows, columns);
        let sides = self.side_calls(&usual);
        [(self.name(), usual)].into_iter().chain(sides).collect()
    }
}

impl fmt::Display for dyn Spec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl fmt::Debug for dyn Spec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
