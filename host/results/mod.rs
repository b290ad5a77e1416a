//! Result files, and the commands that read them.
#![allow(dead_code)]

mod row;
mod text;
mod write;

pub use row::{FORMAT_VERSION, Metadata, Row, dtype_name};
pub use text::printable;
pub use write::{Format, Writer};

use std::{path::PathBuf, process::ExitCode};

#[derive(clap::Args)]
pub struct CompareArgs {
    /// The file to compare against
    pub a: PathBuf,
    /// The file to judge
    pub b: PathBuf,
    /// Exit with status 1 if B is slower than this speedup allows
    #[arg(long, value_name = "RATIO", value_parser = parse_ratio)]
    pub fail_below: Option<f64>,
}

/// Reads the value of `--fail-below`.
pub fn parse_ratio(text: &str) -> Result<f64, String> {
    let ratio = text.trim().parse().ok();
    let ratio = ratio.filter(|ratio: &f64| ratio.is_finite() && *ratio > 0.0);
    ratio.ok_or_else(|| "expected a speedup above 0, such as 0.97".into())
}

pub fn compare(_: &CompareArgs) -> anyhow::Result<ExitCode> {
    anyhow::bail!("not built")
}
#[derive(clap::Args)]
pub struct PlotArgs {}
pub fn plot(_: &PlotArgs) -> anyhow::Result<ExitCode> {
    anyhow::bail!("not built")
}
