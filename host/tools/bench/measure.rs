//! Takes one cell from its buffers to its row: tune, check, time, and time what it is held against.

use super::{
    baseline::Baseline,
    ceiling,
    cell::{Cell, Traffic, name},
    data::MAX_BUFFER_BYTES,
    failure::Failure,
    probe::MAX_LINE,
    stopwatch::{Method, Stopwatch},
    verify::verify,
    workload::Workload,
};
use crate::{
    Plan, Result, Stream,
    spec::Call,
    tools::results::{Row, dtype_name},
    tune::Tuner,
};
use rowfuse_runtime::timing::Effort;
use std::collections::HashMap;

/// Beyond this, the simulator would spend minutes on a cell.
const MAX_SIMULATED_ELEMENTS: usize = 1 << 22;

/// A product's reference reads both whole, into four times as many bytes.
const MAX_FACTOR_BYTES: usize = 1 << 30;

pub struct Bench<'a> {
    stream: &'a Stream,
    stopwatch: Stopwatch<'a>,
    effort: Effort,
    tuner: Tuner,
    /// In seconds.
    ceilings: HashMap<(Traffic, Method), f64>,
    /// Takes the lines of `--verbose`.
    log: Option<&'a dyn Fn(&str)>,
}

impl<'a> Bench<'a> {
    pub fn new(stream: &'a Stream, effort: Effort, log: Option<&'a dyn Fn(&str)>) -> Result<Self> {
        Ok(Self {
            stream,
            stopwatch: Stopwatch::new(stream)?,
            effort,
            tuner: Tuner::new(),
            ceilings: HashMap::new(),
            log,
        })
    }

    /// The cell's row, and why it has no time if it has none.
    pub fn run(&mut self, cell: &Cell) -> (Row, Option<Failure>) {
        let is_simulated = self.stream.device().is_simulator();
        let mut row = identify(cell, is_simulated);
        let outcome = self.admit(cell).and_then(|()| self.figures(cell, &mut row));
        match &outcome {
            Ok(seconds) => self.complete(cell, *seconds, &mut row),
            Err(failure) => add_note(&mut row, &failure.to_string()),
        }
        if is_simulated {
            add_note(&mut row, "CPU simulator, not a GPU");
        }
        (row, outcome.err())
    }

    fn admit(&self, cell: &Cell) -> Result<(), Failure> {
        let (device, shape, traffic) = (self.stream.device(), cell.shape, cell.traffic());
        // A product's step along K costs the simulator about what a row kernel's element does.
        let steps = if cell.kind.is_product {
            cell.depth.div_ceil(64)
        } else {
            1
        };
        let reason = if device.is_simulator()
            && shape.elements().saturating_mul(steps) > MAX_SIMULATED_ELEMENTS
        {
            format!("too large for the simulator, which takes {MAX_SIMULATED_ELEMENTS} elements")
        } else if traffic.read > device.info().memory_bytes {
            "too large for the device's memory".into()
        } else if traffic.read.max(traffic.written) > MAX_BUFFER_BYTES {
            "too large for the benchmark, which reads and writes under 64 GiB each".into()
        } else if cell.kind.is_product && traffic.read > MAX_FACTOR_BYTES {
            "too large to check on the host, which takes 1 GiB of factors".into()
        } else if shape.rows.max(shape.columns) > MAX_LINE {
            format!("too long to check on the host, which takes {MAX_LINE} rows or columns")
        } else {
            return Ok(());
        };
        Err(Failure::NotRun(reason))
    }

    /// Returns the cell's time. Its buffers are freed before the ceiling needs its own.
    fn figures(&mut self, cell: &Cell, row: &mut Row) -> Result<f64, Failure> {
        let stream = self.stream;
        let mut workload = Workload::new(stream, cell, cell.calls())?;
        let calls = workload.calls.timed.iter().zip(&workload.set(0).timed);
        let plans = calls
            .map(|(case, call)| self.plan(cell, case.kind.name(), call))
            .collect::<Result<Vec<_>>>()?;
        if cell.tuned {
            workload.use_plans(stream, &plans)?;
        }
        row.plan = plans
            .iter()
            .map(Plan::to_string)
            .collect::<Vec<_>>()
            .join(" | ");
        row.extra_bytes = Some(workload.extra_bytes(stream)? as u64);

        let claims = workload.check(stream)?;
        let timing = self.stopwatch.time(&workload, cell.method, self.effort)?;
        // Calls that follow each other closely can race where a lone one does not. Sustained
        // calls in place have no reference, as each works on the result of the last.
        if cell.method == Method::Cold || !workload.works_in_place() {
            verify(workload.probe(stream), &claims, 0.0).map_err(|f| f.within("after timing"))?;
        }

        drop(workload);
        if let Some(unfused) = cell.baseline() {
            let timed = Baseline::new(stream, cell, unfused)
                .map_err(Failure::from)
                .and_then(|mut baseline| {
                    let claims = baseline.claims(stream)?;
                    baseline.check(stream, &claims)?;
                    let timing = self.stopwatch.time(&baseline, cell.method, self.effort)?;
                    row.baseline_ms = Some(1e3 * timing.seconds);
                    row.baseline_extra_bytes = Some(baseline.extra_bytes as u64);
                    Ok(())
                });
            match timed.map_err(|failure| failure.within("the unfused baseline")) {
                Err(failure @ Failure::NotRun(_)) => add_note(row, &failure.to_string()),
                other => other?,
            }
        }
        row.spread_percent = timing.spread.map(|spread| 100.0 * spread);
        Ok(timing.seconds)
    }

    fn complete(&mut self, cell: &Cell, seconds: f64, row: &mut Row) {
        let billions_a_second = |count: usize| count as f64 / seconds / 1e9;
        row.ms = Some(1e3 * seconds);
        row.gbs = Some(billions_a_second(cell.traffic().total()));
        row.gflops = cell.flops().map(billions_a_second);
        if cell.kind.is_product {
            return;
        }
        match self.ceiling(cell) {
            Ok(ceiling) => {
                row.ceiling_ms = Some(1e3 * ceiling);
                row.ceiling_percent = Some(100.0 * ceiling / seconds);
            }
            Err(error) => add_note(row, &format!("no ceiling: {error}")),
        }
    }

    fn plan(&self, cell: &Cell, name: &str, call: &Call) -> Result<Plan> {
        match (cell.tuned, self.log) {
            (false, _) => call.plan(self.stream.device()),
            (true, None) => self.tuner.plan_any(&**call, self.stream),
            (true, Some(log)) => {
                let tuning = self.tuner.tune_any(&**call, self.stream)?;
                for trial in &tuning.trials {
                    let marks = [
                        (trial.finalist, " finalist"),
                        (trial.plan == tuning.default, " default"),
                        (trial.plan == tuning.best, " best"),
                    ];
                    let marks: String = marks
                        .iter()
                        .filter(|(on, _)| *on)
                        .map(|(_, mark)| *mark)
                        .collect();
                    let (time, plan) = (self.microseconds(trial.time.as_secs_f64()), trial.plan);
                    log(&format!("plan {cell} {name}: {time} [{plan}]{marks}"));
                }
                Ok(tuning.best)
            }
        }
    }

    fn ceiling(&mut self, cell: &Cell) -> Result<f64> {
        let key = (cell.traffic(), cell.method);
        if let Some(&seconds) = self.ceilings.get(&key) {
            return Ok(seconds);
        }
        let (timing, trials) = ceiling::measure(
            self.stream,
            &mut self.stopwatch,
            key.0,
            cell.method,
            self.effort,
        )?;
        if let Some(log) = self.log {
            for (seconds, variant) in trials {
                log(&format!(
                    "ceiling {cell}: {} [{variant}]",
                    self.microseconds(seconds)
                ));
            }
        }
        self.ceilings.insert(key, timing.seconds);
        Ok(timing.seconds)
    }

    fn microseconds(&self, seconds: f64) -> String {
        let is_simulated = self.stream.device().is_simulator();
        let label = if is_simulated {
            " on the simulator"
        } else {
            ""
        };
        format!("{:.3} us{label}", 1e6 * seconds)
    }
}

/// The columns that say which cell a row is.
fn identify(cell: &Cell, is_simulated: bool) -> Row {
    let timing = match cell.method {
        _ if is_simulated => "simulator",
        Method::Cold => "cold",
        Method::Sustained { .. } => "sustained",
    };
    Row {
        suite: name(&cell.suite),
        kind: cell.kind_name(),
        dtype: dtype_name(cell.dtype),
        quant: name(&cell.quant),
        m: cell.shape.rows as u64,
        n: cell.shape.columns as u64,
        weight_dtype: cell.weight_dtype().map(dtype_name).unwrap_or_default(),
        timing: timing.into(),
        tuned: Some(cell.tuned),
        ..Row::default()
    }
}

fn add_note(row: &mut Row, note: &str) {
    if !row.note.is_empty() {
        row.note += "; ";
    }
    row.note += note;
}
