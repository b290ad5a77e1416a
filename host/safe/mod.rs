//! The safe interface: operations on borrowed views of typed buffers.
//!
//! It adds to [`raw`](crate::raw) just what makes a launch safe. Every operand lies within a live
//! buffer of the stream's device, and every output comes from an exclusive borrow. The raw layer
//! makes all other checks.

mod call;
mod cross_entropy;
mod norm;
mod view;

pub use call::Call;
pub use cross_entropy::{CrossEntropy, CrossEntropyBackward};
pub use norm::{NormBackward, NormForward};
pub use view::{Layout, View, ViewMut};
