//! Operations that are matrix products, and their plans.

pub(crate) mod operation;
mod plan;

pub use operation::{ProductKernels, ProductLaunch};
pub use plan::{EngineKind, Pairing, Product, TilePlan};
