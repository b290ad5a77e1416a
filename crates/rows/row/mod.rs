//! Rows: who works on them, where they lie, and how they get on chip. This layer owns the ragged
//! ends, the alignment and the 64-bit offsets, so that a kernel body is left with the formula.

mod band;
mod block_scales;
mod block_sums;
mod byte_tile;
mod bytes;
mod fetch;
mod form;
mod line;
mod nested;
mod number;
mod pairing;
mod run;
mod scalars;
mod sections;
mod shape;
mod span;
mod stash;
mod strided;
mod strips;
mod team;
mod tiling;
mod totals;
mod transpose;
mod view;

pub use band::BAND_ROWS;
pub use block_scales::BlockScales;
pub use block_sums::{OwnSums, Partials};
pub use form::{ForRows, RowForm};
pub use line::Line;
pub use nested::Nested;
pub use number::{Loaded, Number, NumberType};
pub use pairing::{PairTable, Pairing, TableStash};
pub use scalars::{Indices, Scalars};
pub use sections::{PerSection, Sections};
pub use shape::{Domain, Row, Shape, Slabs};
pub use span::{FRINGE_THREADS, MAX_BATCH, Span, Spans};
pub use stash::{Held, Room, ScalarStash, Stash, Taken};
pub use strided::{Alternating, Strided};
pub use strips::Strips;
pub use team::Team;
pub use tiling::{Framing, LINE_BYTES, NARROW_STEPS, Tiling, TilingPlan};
pub use transpose::{Bands, Transposition};
pub use view::{Format, Gathered, PerColumn, Rows, Source};
