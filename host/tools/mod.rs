//! The `rowfuse` program.

pub mod bench;
pub mod check;
pub mod cli;
mod console;
mod device_choice;
pub mod guide;
pub mod results;
