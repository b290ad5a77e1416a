#![doc = include_str!("README.md")]

mod any;
mod column_sums;
mod launch;
mod operands;
mod operation;
mod options;
pub mod plan;
pub mod product;
mod survey;
pub mod tune;

pub use any::AnyOperation;
pub use launch::{Launch, launch_entry};
pub use operands::{
    Access, Extent, Indexing, Operand, Operands, Types, Views, all_aligned, checks,
};
pub use operation::{Kernels, Operation};
pub use options::{LaunchOptions, Schedule};
pub use plan::{Placement, Plan, Problem, Profile};
pub use survey::Survey;

#[doc(hidden)]
pub mod private {
    pub use crate::any::Planned;
    pub use crate::operands::{Read, Settings, Slot, Update, Write, setting};
    pub use rowfuse_runtime::{Device, Matrix, Result, Stream};

    pub mod product {
        pub use crate::product::operation::{
            candidates, launch, plan, tuning_key, workspace_bytes,
        };
    }
}
