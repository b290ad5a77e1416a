//! Cross-entropy of logits against class indices.
//!
//! `totals::count` finds what the mean divides by, `rows::forward` then writes each row's loss and
//! its finished gradient, and `totals::sum_losses` adds the losses. The host never waits.

mod classes;
mod definition;
pub mod entries;
mod logits;
mod part;
mod results;
mod resuming;
pub mod rows;
mod shard;
pub mod totals;

pub use {classes::Classes, definition::Definition, shard::Summaries};
