//! The command line of the `rowfuse` program.

mod info;

use super::{bench, check, console, results};
use clap::Parser;
use std::process::ExitCode;

#[derive(Parser)]
#[command(name = "rowfuse", version, about)]
enum Command {
    /// Check and time the kernels
    Bench(Box<bench::Args>),
    /// Run the table of test cases on a device
    Check(check::Args),
    /// Compare two result files
    Compare(results::CompareArgs),
    /// Show the device, the driver and the embedded PTX, and what is missing
    Info(info::Args),
    /// Draw result files as an SVG
    Plot(results::PlotArgs),
}

/// Runs the command. An error gives the status 2, as bad usage does.
pub fn main() -> ExitCode {
    // At `ulimit -f` a write then fails and is undone, where the signal would kill it half-way.
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let outcome = match Command::parse() {
        Command::Bench(args) => bench::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Compare(args) => results::compare(&args),
        Command::Info(args) => info::run(&args),
        Command::Plot(args) => results::plot(&args),
    };
    outcome.unwrap_or_else(|error| {
        console::note(&format!("error: {error:#}"));
        ExitCode::from(2)
    })
}
