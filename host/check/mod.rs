//! `rowfuse check`: a table of cases against the f64 reference, on the simulator or a GPU.
//!
//! A [`Case`] describes a call. A [`Tester`] lays out its operands between guard zones, runs it
//! twice and judges the outputs. A [`Runner`] does that for many cases at once.

mod call;
mod case;
mod command;
mod device_choice;
mod expected;
mod image;
mod inputs;
mod kind;
mod operand;
mod plan_choice;
pub mod proofs;
mod random;
mod runner;
mod table;
mod tester;
mod verdict;

pub use call::Call;
pub use case::{Case, FLOATS};
pub use command::{Args, run};
pub use device_choice::DeviceChoice;
pub use kind::Kind;
pub use operand::{Layout, Role, Values};
pub use plan_choice::PlanChoice;
pub use random::{random_case, random_case_within};
pub use runner::{Failure, Report, Runner};
pub use table::{Size, table};
pub use tester::{Launch, Tester};
