//! The command line of the `rowfuse` program.

use crate::{bench, check, results};
use clap::Parser;
use std::process::ExitCode;

#[derive(Parser)]
#[command(name = "rowfuse", version, about)]
enum Command {
    /// Check and time the kernels
    Bench(bench::Args),
    /// Run the table of test cases on a device
    Check(check::Args),
    /// Compare two result files
    Compare(results::CompareArgs),
    /// Draw result files as an SVG
    Plot(results::PlotArgs),
}

pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(args) => bench::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Compare(args) => results::compare(&args),
        Command::Plot(args) => results::plot(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}
