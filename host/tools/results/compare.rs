//! `rowfuse compare`.

use super::{
    ResultFile, Row,
    cells::{Variant, distinct_rows, group_by, identity},
    pairing::{Pair, is_below, pair},
    print_warnings, printable,
    write::significant,
};
use crate::tools::console::{Console, note};
use anyhow::{Result, bail, ensure};
use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

const FASTER: f64 = 1.05;
const SLOWER: f64 = 0.95;

#[derive(clap::Args, Default)]
pub struct CompareArgs {
    /// The baseline's result file
    pub a: PathBuf,
    /// The result file to judge. A speedup above 1 means that it is faster
    pub b: PathBuf,
    /// Exit with status 1 if the geomean is below RATIO, if a cell is and by more than its noise, or
    /// if a cell failed in B alone
    #[arg(long, value_name = "RATIO", value_parser = parse_ratio)]
    pub fail_below: Option<f64>,
    /// Take only the rows of A with this tag
    #[arg(long, value_name = "TAG")]
    pub tag_a: Option<String>,
    /// Take only the rows of B with this tag
    #[arg(long, value_name = "TAG")]
    pub tag_b: Option<String>,
}

/// Reads the value of `--fail-below`.
pub fn parse_ratio(text: &str) -> Result<f64, String> {
    let ratio = text.trim().parse().ok();
    let ratio = ratio.filter(|ratio: &f64| ratio.is_finite() && *ratio > 0.0);
    ratio.ok_or_else(|| "expected a speedup above 0, such as 0.97".into())
}

pub fn compare(args: &CompareArgs) -> Result<ExitCode> {
    let (file_a, file_b) = (ResultFile::open(&args.a)?, ResultFile::open(&args.b)?);
    let mut warnings = Vec::new();
    let a = select(&file_a, &args.a, args.tag_a.as_deref(), &mut warnings)?;
    let b = select(&file_b, &args.b, args.tag_b.as_deref(), &mut warnings)?;
    let pairs = pair(&a, &b);
    warnings.extend(doubts(&file_a, &file_b, &pairs));
    print_warnings(&warnings);

    let sections = [
        vec![
            heading("A", &args.a, &file_a, &a),
            heading("B", &args.b, &file_b, &b),
        ],
        table(&pairs),
        leftovers(&pairs),
    ];
    let console = Console::default();
    for lines in sections.iter().filter(|lines| !lines.is_empty()) {
        console.print(&(lines.join("\n") + "\n"))?;
    }
    // The summary stays the last line, even where both streams go to one place.
    let regressions = args.fail_below.map(|limit| regressions(&pairs, limit));
    let regressions = regressions.unwrap_or_default();
    for regression in &regressions {
        note(&format!("regression: {regression}"));
    }
    console.print(&summary(&pairs))?;
    Ok(ExitCode::from(u8::from(!regressions.is_empty())))
}

/// The rows to compare: one for each cell.
fn select<'a>(
    file: &'a ResultFile,
    path: &Path,
    tag: Option<&str>,
    warnings: &mut Vec<String>,
) -> Result<Vec<&'a Row>> {
    let name = path.display().to_string();
    let mut rows = distinct_rows(file, &name, warnings);
    if let Some(tag) = tag {
        rows.retain(|(row, _)| row.tag == tag);
        ensure!(!rows.is_empty(), "{name}: no row has the tag {tag:?}");
    }
    for ((key, _), same) in group_by(&rows, |(row, _)| identity(row)) {
        if let [(one, first), (another, second), ..] = same[..] {
            bail!(
                "{name}: {first} and {second} both hold {key}, with the tags {:?} and {:?}: \
                 choose one with `rowfuse compare --tag-a TAG --tag-b TAG`",
                one.tag,
                another.tag
            );
        }
    }
    Ok(rows.into_iter().map(|(row, _)| row).collect())
}

/// Reasons why the times may not be comparable.
fn doubts(a: &ResultFile, b: &ResultFile, pairs: &[Pair]) -> Vec<String> {
    let mut doubts = Vec::new();
    let differing = |key| {
        let values = a.metadata.get(key).zip(b.metadata.get(key));
        values.filter(|(a, b)| !a.eq_ignore_ascii_case(b))
    };
    if let Some((a, b)) = differing("device") {
        doubts.push(format!("the devices differ: A ran on {a}, and B on {b}"));
    } else if let Some((a, b)) = differing("multiprocessors") {
        doubts.push(format!(
            "the devices differ: A has {a} multiprocessors, and B {b}"
        ));
    }
    let mut timings = pairs
        .iter()
        .filter_map(|pair| Variant::Timing.of(pair.a?).zip(Variant::Timing.of(pair.b?)));
    if let Some((a, b)) = timings.find(|(a, b)| a != b) {
        doubts.push(format!(
            "the timing methods differ: A's is {a}, and B's {b}"
        ));
    }
    if pairs.iter().all(|pair| pair.speedup().is_none()) {
        doubts.push("no cell has a time in both files".into());
    }
    doubts
}

fn heading(side: &str, path: &Path, file: &ResultFile, rows: &[&Row]) -> String {
    let tags = group_by(rows, |row| row.tag.as_str()).into_iter();
    let tags = tags.filter(|(tag, _)| !tag.is_empty()).take(4);
    let mut parts = vec![format!("{side}: {}", path.display())];
    parts.extend(tags.map(|(tag, _)| format!("tag {tag}")));
    parts.extend(file.metadata.get("device").map(String::from));
    printable(&parts.join(", "))
}

fn table(pairs: &[Pair]) -> Vec<String> {
    const TITLES: [&str; 12] = [
        "kind", "dtype", "quant", "M", "N", "A ms", "B ms", "A GB/s", "B GB/s", "A/B", "", "",
    ];
    const NUMBERS: std::ops::Range<usize> = 3..10;
    let mut rows = vec![TITLES.map(String::from)];
    rows.extend(pairs.iter().filter_map(table_row));
    if rows.len() == 1 {
        return Vec::new();
    }
    let widths: [usize; 12] = std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.max().unwrap_or(0).min(40)
    });
    let line = |row: &[String; 12]| {
        let cells = row.iter().zip(widths).enumerate();
        let cells = cells.map(|(column, (cell, width))| match NUMBERS.contains(&column) {
            true => format!("{cell:>width$}"),
            false => format!("{cell:width$}"),
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    let mut lines: Vec<_> = rows.iter().map(line).collect();
    if pairs.iter().any(Pair::is_within_noise) {
        lines.push("~ marks a difference that is inside the noise".into());
    }
    lines
}

fn table_row(pair: &Pair) -> Option<[String; 12]> {
    let (a, b, speedup) = (pair.a?, pair.b?, pair.speedup()?);
    let bandwidth = |row: &Row| row.gbs.map_or("nan".into(), |gbs| significant(gbs, 3, 1));
    let marks = [
        (!is_below(speedup, FASTER), "+"),
        (!is_below(SLOWER, speedup), "-"),
        (pair.is_within_noise(), "~"),
    ];
    let marks = marks.into_iter().filter(|(applies, _)| *applies);
    Some([
        printable(pair.key.kind),
        printable(pair.key.dtype),
        printable(pair.key.quant),
        pair.key.m.to_string(),
        pair.key.n.to_string(),
        significant(a.ms?, 4, 4),
        significant(b.ms?, 4, 4),
        bandwidth(a),
        bandwidth(b),
        format!("{speedup:.3}"),
        marks.map(|(_, mark)| mark).collect::<Vec<_>>().join(" "),
        pair.variant.clone(),
    ])
}

/// The cells that one side lacks, and those that failed.
fn leftovers(pairs: &[Pair]) -> Vec<String> {
    let mut lines = Vec::new();
    for pair in pairs.iter().filter(|pair| pair.speedup().is_none()) {
        for (side, row, partner) in [("A", pair.a, pair.b), ("B", pair.b, pair.a)] {
            let Some(row) = row else { continue };
            let verdict = match (row.ms, partner) {
                (Some(_), Some(_)) => continue,
                (Some(_), None) => format!("only in {side}"),
                (None, Some(_)) => format!("failed in {side}"),
                (None, None) => format!("only in {side}, and failed"),
            };
            let mut parts = vec![verdict, pair.name()];
            if row.ms.is_none() && !row.note.is_empty() {
                parts.push(printable(&row.note));
            }
            lines.push(parts.join(": "));
        }
    }
    lines
}

fn geomean(pairs: &[Pair]) -> Option<f64> {
    let logarithms: Vec<_> = pairs
        .iter()
        .filter_map(Pair::speedup)
        .map(f64::ln)
        .collect();
    let mean = logarithms.iter().sum::<f64>() / logarithms.len() as f64;
    Some(mean.exp()).filter(|mean| !mean.is_nan())
}

fn summary(pairs: &[Pair]) -> String {
    let speedups = || pairs.iter().filter_map(Pair::speedup);
    let figures = [
        geomean(pairs),
        speedups().reduce(f64::min),
        speedups().reduce(f64::max),
    ];
    let [geomean, min, max] = figures.map(|x| x.map_or("n/a".into(), |x| format!("{x:.3}")));
    let count = speedups().count();
    format!("geomean {geomean}  min {min}  max {max}  count {count}")
}

fn regressions(pairs: &[Pair], limit: f64) -> Vec<String> {
    let of_pair = |pair: &Pair| match pair.speedup() {
        Some(speedup) if is_below(speedup, limit) && !pair.is_within_noise() => {
            Some(format!("{} is at {speedup:.3}, below {limit}", pair.name()))
        }
        None if pair.a?.ms.is_some() && pair.b?.ms.is_none() => {
            Some(format!("{} ran in A, and failed in B", pair.name()))
        }
        _ => None,
    };
    let overall = match geomean(pairs) {
        None => Some("nothing could be compared".into()),
        Some(mean) => {
            is_below(mean, limit).then(|| format!("all cells average {mean:.3}, below {limit}"))
        }
    };
    pairs.iter().filter_map(of_pair).chain(overall).collect()
}
