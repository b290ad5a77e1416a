//! An operation's operands: their declaration, and all that follows from it.

pub mod checks;
mod cut;
mod declare;
mod declared;
mod overlap;
mod shapes;
mod views;

pub use cut::all_aligned;
pub use declare::{Operands, Settings, Slot, setting};
pub use declared::{Access, Extent, Indexing, Operand, Read, Types, Update, Write};
pub use overlap::Regions;
pub use shapes::problem_of;
pub(crate) use views::format;
pub use views::{Views, precision};
