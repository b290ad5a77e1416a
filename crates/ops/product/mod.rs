//! Operations that are matrix products, and their plans.

mod matrices;
pub(crate) mod operation;
mod plan;

pub use matrices::{Matrices, Scratch, slice, slice_mut};
pub use operation::{ProductKernels, ProductLaunch};
pub use plan::{EngineKind, Listing, Pairing, Product, TilePlan};
