//! The safe interface: operations on borrowed views of typed buffers.
//!
//! It adds to the raw one just what makes a launch safe. Every operand lies within a live buffer of the
//! stream's device, and every output comes from an exclusive borrow. The raw layer makes all other checks.

mod call;
mod declare;

pub(crate) use call::Borrows;
pub use call::Call;
pub(crate) use declare::declare;
