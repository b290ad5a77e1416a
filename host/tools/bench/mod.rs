//! `rowfuse bench`: checks and times the kernels. `docs/benchmarks.md` is its manual.
//!
//! The flags select cells of the suites. Each cell gets its operands on the device, is checked
//! against the reference and is timed beside its ceiling. Its row goes to the table and the file.

mod args;
mod baseline;
mod ceiling;
mod cell;
mod data;
mod expect;
mod failure;
mod measure;
mod operands;
mod probe;
mod select;
mod shape;
mod stopwatch;
mod suite;
mod table;
#[cfg(test)]
mod tests;
mod verify;
mod workload;

pub use args::Args;
pub use shape::{Shape, ShapeError, parse_shapes};

use crate::{
    Device, Stream,
    tools::{
        console::{self, Console},
        device_choice::DeviceChoice,
        results::{self, CompareArgs, Format, Metadata, Row, Writer},
    },
};
use anyhow::Result;
use cell::Cell;
use failure::Failure;
use measure::Bench;
use select::Selection;
use std::process::ExitCode;
use table::Table;

/// Runs the benchmark. The status is 1 if a cell gave a wrong result or a kernel failed.
pub fn run(args: &Args) -> Result<ExitCode> {
    if let [a, b] = &args.compare[..] {
        let (a, b, fail_below) = (a.clone(), b.clone(), args.fail_below);
        return results::compare(&CompareArgs {
            a,
            b,
            fail_below,
            strict: args.strict,
            ..Default::default()
        });
    }
    let selection = Selection::parse(args)?;
    if args.list {
        return list(args.device, &selection).map(|()| ExitCode::SUCCESS);
    }
    let device = args.device.open(None)?;
    let metadata = Metadata::new(&device, &args.tag);
    let create = |path| Writer::create(path, Format::of(path), &metadata);
    let file = args.out.as_deref().map(create).transpose()?;
    if device.is_simulator() && args.shapes.is_empty() {
        console::note(
            "note: on the simulator, small shapes stand in for the suites' own; --shapes gives others",
        );
    }

    let outcome = run_cells(args, &device, &selection.cells(device.is_simulator()), file)?;
    if args.json {
        Console::default().print(Format::Json.render(&metadata, &outcome.rows)?.trim_end())?;
    }
    if outcome.failed > 0 {
        let (failed, count) = (outcome.failed, outcome.rows.len());
        console::note(&format!("error: {failed} of {count} cells failed"));
    }
    outcome.saved?;
    Ok(ExitCode::from(u8::from(outcome.failed > 0)))
}

fn list(device: DeviceChoice, selection: &Selection) -> Result<()> {
    // A GPU's cells can be listed on a machine that has none.
    let is_simulated = match device {
        DeviceChoice::Cuda(_) => false,
        other => other.open(None)?.is_simulator(),
    };
    let console = Console::default();
    selection.cells(is_simulated).iter().try_for_each(|cell| {
        let tuned = if cell.tuned { " tuned" } else { "" };
        console.print(&format!("{} {cell}{tuned}", cell::name(&cell.suite)))
    })
}

struct Outcome {
    rows: Vec<Row>,
    /// It leaves out the cells that were too large to run.
    failed: usize,
    /// A row that the file could not take ends the run, but is still printed.
    saved: Result<()>,
}

/// Hands each row to the file and the table as it finishes.
fn run_cells(
    args: &Args,
    device: &Device,
    cells: &[Cell],
    mut file: Option<Writer>,
) -> Result<Outcome> {
    let (stream, progress) = (Stream::new(device)?, console::progress_bar(cells.len())?);
    let log = |line: &str| progress.suspend(|| console::note(line));
    let mut bench = Bench::new(&stream, args.effort(), args.verbose.then_some(&log))?;
    let (table, console) = (Table::new(cells, device), Console::default());
    let show = |text: String| match args.json {
        true => Ok(()),
        false => progress.suspend(|| console.print(&text)),
    };

    show(Table::title(device))?;
    let (mut rows, mut failed, mut saved) = (Vec::<Row>::new(), 0, Ok(()));
    for cell in cells {
        progress.set_message(cell.to_string());
        let (mut row, failure) = bench.run(cell);
        row.tag.clone_from(&args.tag);
        if let Some(file) = &mut file {
            saved = file.write(&row);
        }
        if rows.last().is_none_or(|last| last.suite != row.suite) {
            show(table.heading(&row))?;
        }
        show(table.line(&row))?;
        rows.push(row);
        progress.inc(1);

        // After a kernel's fault, the driver refuses all further work.
        let lost = stream
            .synchronize()
            .inspect_err(|error| log(&format!("error: the run ends here: {error}")))
            .is_err();
        failed +=
            usize::from(lost || matches!(failure, Some(Failure::Wrong(_) | Failure::Fault(_))));
        let nobody_reads = console.is_closed() && file.is_none();
        if lost || saved.is_err() || nobody_reads || (failed > 0 && args.fail_fast) {
            break;
        }
    }
    progress.finish_and_clear();
    show(table.summary(&rows))?;
    Ok(Outcome {
        rows,
        failed,
        saved,
    })
}
