//! The table that a person reads. Its lines come one at a time, so the widths are set beforehand.

use super::{args::distinct, cell::Cell};
use crate::{
    Device,
    tools::results::{Row, printable},
};
use indicatif::BinaryBytes;

const ABSENT: &str = "-";

pub struct Table {
    kind_width: usize,
    shape_width: usize,
    is_simulated: bool,
}

impl Table {
    pub fn new(cells: &[Cell], device: &Device) -> Self {
        let widest = |text: fn(&Cell) -> String| cells.iter().map(|cell| text(cell).len()).max();
        Self {
            kind_width: widest(|cell| cell.kind_name())
                .unwrap_or(0)
                .max("kind".len()),
            shape_width: widest(|cell| cell.shape.to_string()).unwrap_or(0),
            is_simulated: device.is_simulator(),
        }
    }

    pub fn title(device: &Device) -> String {
        let info = device.info();
        let warning = if device.is_simulator() {
            "\nThe results are checked, but the times are the CPU's and say nothing of a GPU."
        } else {
            ""
        };
        let (name, count) = (&info.name, info.multiprocessors);
        format!(
            "{name}, {count} multiprocessors, {} kernels{warning}",
            info.architecture
        )
    }

    /// What comes before the first row of a suite.
    pub fn heading(&self, row: &Row) -> String {
        let header = [
            "kind", "dtype", "quant", "MxN", "ms", "GB/s", "ceiling", "spread", "extra", "plan",
        ];
        format!(
            "\n{} suite, {} timing\n{}",
            row.suite,
            row.timing,
            self.align(header)
        )
    }

    pub fn line(&self, row: &Row) -> String {
        let number = |value: Option<f64>, decimals: usize, unit: &str| {
            value.map_or(ABSENT.into(), |value| format!("{value:.decimals$}{unit}"))
        };
        let gbs_decimals = match row.gbs {
            Some(..1.0) => 5,
            Some(..100.0) => 3,
            _ => 1,
        };
        let cells = [
            row.kind.clone(),
            row.dtype.clone(),
            row.quant.clone(),
            format!("{}x{}", row.m, row.n),
            number(row.ms, 6, ""),
            number(row.gbs, gbs_decimals, ""),
            number(row.ceiling_percent, 1, "%"),
            number(row.spread_percent, 1, "%"),
            row.extra_bytes
                .map_or(ABSENT.into(), |bytes| BinaryBytes(bytes).to_string()),
            remarks(row),
        ];
        self.align(cells.each_ref().map(String::as_str))
    }

    /// The geometric mean of percent of the ceiling for each kind, and the cells with no figure.
    pub fn summary(&self, rows: &[Row]) -> String {
        let device = if self.is_simulated {
            ", on the simulator"
        } else {
            ""
        };
        let is_rated = rows.iter().any(|row| teraflops(row).is_some());
        let figure = if is_rated {
            "geometric means"
        } else {
            "percent of the ceiling"
        };
        let mut text = format!("\n{figure}{device}");
        let labels = distinct(rows.iter().map(label));
        let width = labels.iter().map(String::len).max().unwrap_or(0);
        for group in labels {
            let members = rows.iter().filter(|row| label(row) == group);
            let percents: Vec<_> = members
                .clone()
                .filter_map(|row| row.ceiling_percent)
                .collect();
            if let Some(rate) = geomean(members.clone().filter_map(teraflops)) {
                text += &format!(
                    "\n{group:width$}  {rate:.precision$} TFLOP/s",
                    precision = decimals(rate)
                );
                continue;
            }
            let count = format!("{} of {} cells", percents.len(), members.count());
            let Some(least) = percents.iter().copied().reduce(f64::min) else {
                text += &format!("\n{group:width$}  {count}");
                continue;
            };
            let geomean = geomean(percents.into_iter()).unwrap_or(least);
            text += &format!("\n{group:width$}  geomean {geomean:5.1}%  min {least:5.1}%  {count}");
        }
        text
    }

    fn align(&self, cells: [&str; 10]) -> String {
        let [
            kind,
            dtype,
            quant,
            shape,
            ms,
            gbs,
            ceiling,
            spread,
            extra,
            plan,
        ] = cells;
        let (kinds, shapes) = (self.kind_width, self.shape_width);
        let ms_width = if self.is_simulated { 12 } else { 10 };
        format!(
            "{kind:kinds$}  {dtype:8}  {quant:5}  {shape:>shapes$}  {ms:>ms_width$}  {gbs:>7}  \
             {ceiling:>7}  {spread:>6}  {extra:>11}  {plan}"
        )
    }
}

/// The figure of a product, which has a time and no ceiling.
fn teraflops(row: &Row) -> Option<f64> {
    Some(row.gflops? / 1e3).filter(|_| row.ceiling_ms.is_none())
}

/// The simulator's rates are tiny.
fn decimals(teraflops: f64) -> usize {
    if teraflops < 1.0 { 6 } else { 1 }
}

fn geomean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let logarithms: Vec<_> = values.map(f64::ln).collect();
    (!logarithms.is_empty())
        .then(|| (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp())
}

fn label(row: &Row) -> String {
    let quant = Some(row.quant.as_str()).filter(|quant| *quant != "none");
    let tuned = row.tuned.and_then(|tuned| tuned.then_some("tuned"));
    let words = [Some(row.kind.as_str()), quant, tuned];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// The plan, the baseline and the note.
fn remarks(row: &Row) -> String {
    let tuned = if row.tuned == Some(true) {
        "tuned: "
    } else {
        ""
    };
    let mut remarks = Vec::new();
    remarks.extend(teraflops(row).map(|rate| format!("{rate:.*} TFLOP/s", decimals(rate))));
    if !row.plan.is_empty() {
        remarks.push(format!("{tuned}{}", row.plan));
    }
    if let (Some(ms), Some(baseline_ms), Some(extra), Some(baseline_extra)) = (
        row.ms,
        row.baseline_ms,
        row.extra_bytes,
        row.baseline_extra_bytes,
    ) {
        let memory = if extra <= baseline_extra {
            "saved"
        } else {
            "more"
        };
        remarks.push(format!(
            "{:.2}x the speed of the unfused baseline ({baseline_ms:.6} ms), {} {memory}",
            baseline_ms / ms,
            BinaryBytes(baseline_extra.abs_diff(extra)),
        ));
    }
    if !row.note.is_empty() {
        remarks.push(printable(&row.note));
    }
    remarks.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: Table = Table {
        kind_width: 4,
        shape_width: 9,
        is_simulated: false,
    };

    fn row(quant: &str, ceiling_percent: Option<f64>) -> Row {
        Row {
            kind: "fwd".into(),
            quant: quant.into(),
            ceiling_percent,
            ..Row::default()
        }
    }

    #[test]
    fn a_microsecond_keeps_four_digits() {
        let line = TABLE.line(&Row {
            ms: Some(0.001_234_4),
            ..row("none", None)
        });
        assert!(line.contains(" 0.001234 "), "{line}");
    }

    #[test]
    fn the_geomean_is_by_kind_and_leaves_out_failed_cells() {
        let percents = [
            ("none", Some(25.0)),
            ("fp8", None),
            ("none", Some(100.0)),
            ("none", None),
        ];
        let summary = TABLE.summary(&percents.map(|(quant, percent)| row(quant, percent)));
        let lines: Vec<_> = summary.lines().skip(2).collect();
        assert_eq!(
            lines,
            [
                "fwd      geomean  50.0%  min  25.0%  2 of 3 cells",
                "fwd fp8  0 of 1 cells"
            ]
        );
    }

    #[test]
    fn the_baseline_shows_as_a_speedup_and_a_saving() {
        let line = TABLE.line(&Row {
            ms: Some(0.2),
            baseline_ms: Some(0.9),
            extra_bytes: Some(1 << 20),
            baseline_extra_bytes: Some(4 << 20),
            ..Row::default()
        });
        assert!(
            line.ends_with("4.50x the speed of the unfused baseline (0.900000 ms), 3.00 MiB saved")
        );
    }
}
