//! `rowfuse check`: a table of cases against the f64 reference, on the simulator or a GPU.
//!
//! A [`Case`] describes a call. A [`Tester`] lays out its operands between guard zones, runs it
//! twice and judges the outputs. A [`Runner`] does that for many cases at once.

mod command;
mod image;
pub mod proofs;
mod random;
mod runner;
mod table;
mod tester;
mod verdict;

pub use super::device_choice::DeviceChoice;
pub use crate::{
    catalog::{is_built_for, kind, kinds},
    spec::{Call, Case, FLOATS, Kind, PlanChoice, Role, Size, Strides, Values},
};
pub use command::{Args, run};
pub use random::{random_case, random_case_within};
pub use runner::{Failure, Report, Runner};
pub use table::table;
pub use tester::{Launch, Tester};
