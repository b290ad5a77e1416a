//! Rows: who works on them, where they lie, and how they get on chip. This layer owns the ragged
//! ends, the alignment and the 64-bit offsets, so that a kernel body is left with the formula.
//!
//! A [`Team`] of threads shares a row. Each thread takes every `n`th [`Span`] of 16 bytes, so
//! neighbouring threads touch neighbouring memory. A [`Stash`] copies a thread's spans into shared
//! memory, where later passes over the row find them.

mod band;
mod block_sums;
mod byte_tile;
mod fetch;
mod layout;
mod line;
mod run;
mod scalars;
mod shape;
mod span;
mod stash;
mod team;
mod totals;
mod view;

pub use band::{BAND_ROWS, Patch};
pub use block_sums::OwnSums;
pub use byte_tile::ByteTile;
pub use layout::{Framing, LINE_BYTES, Layout, NARROW_STEPS, Unrolling};
pub use line::Line;
pub use scalars::{Indices, Scalars};
pub use shape::{Row, Shape, Slabs};
pub use span::{FRINGE_THREADS, MAX_BATCH, Span, Spans};
pub use stash::{Held, ScalarStash, Stash};
pub use team::Team;
pub use totals::Totals;
pub use view::{Format, Gather, Gathered, Rows, Source};
