//! Printing that survives a closed pipe, where `println!` would panic.

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::{
    cell::Cell,
    io::{self, ErrorKind, Write},
};

/// Standard output.
#[derive(Default)]
pub struct Console {
    is_closed: Cell<bool>,
}

impl Console {
    /// Prints a line. That nobody reads it any more is no error, but a full disk is.
    pub fn print(&self, line: &str) -> Result<()> {
        match writeln!(io::stdout(), "{line}") {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => self.is_closed.set(true),
            written => written.context("cannot write to standard output")?,
        }
        Ok(())
    }

    /// Whether the reader has gone, as `head` does.
    pub fn is_closed(&self) -> bool {
        self.is_closed.get()
    }
}

/// Prints a line on standard error. If that fails, there is nowhere left to say so.
pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// On standard error, and only if that is a terminal.
pub fn progress_bar(steps: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}")?;
    let bar = ProgressBar::new(steps as u64).with_style(style);
    Ok(bar.with_finish(ProgressFinish::AndClear))
}
