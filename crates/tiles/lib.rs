#![doc = include_str!("README.md")]
#![no_std]
#![warn(missing_docs)]

mod epilogue;
mod fetch;
mod fragment;
mod matrix;
mod mma;
mod packets;
mod parts;
mod ring;
mod scaled;
mod schedule;
mod source;
mod wgmma;
mod writer;

pub use epilogue::Epilogue;
pub use fragment::{Fragment, Rounded};
pub use matrix::{Input, Output, Placed};
pub use mma::Mma;
pub use packets::Packets;
pub use parts::sum_parts;
pub use rowfuse_rows::element::{Bf16, F16, F32};
pub use scaled::{SCALED_BLOCK, Scaled, Scales};
pub use schedule::{Listed, Piece, Raster, Scheduler, Sharing, Tile};
pub use source::{Chained, Factor, Factors, Panel, Source};
pub use wgmma::Wgmma;
pub use writer::Writer;

/// The side of a panel, the columns of a fragment, and the length of a step along K.
pub const PANEL: u32 = 64;

/// A main loop, for one kind of tensor core.
pub trait Engine {
    /// Works out this block's tiles of the product, and hands each to the epilogue. It is the whole
    /// of a kernel: every thread calls it once, and it has all the shared memory. It panics, which
    /// on a GPU is a trap, if the launch does not suit the engine.
    fn multiply(source: &impl Source, scheduler: &impl Scheduler, epilogue: &impl Epilogue);
}
