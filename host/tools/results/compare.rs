//! `rowfuse compare`.

use super::{
    ResultFile, Row,
    cells::{Variant, distinct_rows, group_by, identity},
    gate,
    pairing::{Pair, geomean, is_below, pair},
    print_warnings, printable,
    write::significant,
};
use crate::tools::console::{Console, note};
use anyhow::{Result, bail, ensure};
use std::{
    iter,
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
    /// Exit with status 1 if either file lacks a cell of the other, or if a cell failed in B alone
    #[arg(long)]
    pub strict: bool,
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
    if args.fail_below.is_some() && !args.strict {
        warnings.extend(gate::blind_spot(&pairs));
    }
    print_warnings(&warnings);

    let console = Console::default();
    let headings = [
        heading("A", &args.a, &file_a, &a),
        heading("B", &args.b, &file_b, &b),
    ];
    print_section(&console, headings)?;
    print_section(&console, table(&pairs))?;
    print_section(&console, pairs.iter().flat_map(leftovers))?;
    // The summary stays the last line, even where both streams go to one place.
    let regressions = gate::regressions(&pairs, args.fail_below, args.strict);
    let count = regressions
        .inspect(|text| note(&format!("regression: {text}")))
        .count();
    console.print(&summary(&pairs))?;
    Ok(ExitCode::from(u8::from(count > 0)))
}

/// Lines are printed as they are made, since large files leave no room to keep them.
fn print_section(console: &Console, lines: impl IntoIterator<Item = String>) -> Result<()> {
    let mut lines = lines.into_iter().peekable();
    let gap = lines.peek().map(|_| String::new());
    lines.chain(gap).try_for_each(|line| console.print(&line))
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

fn table(pairs: &[Pair]) -> impl Iterator<Item = String> {
    const TITLES: [&str; 12] = [
        "kind", "dtype", "quant", "M", "N", "A ms", "B ms", "A GB/s", "B GB/s", "A/B", "", "",
    ];
    const NUMBERS: std::ops::Range<usize> = 3..10;
    // They are made twice, which takes less memory than keeping them.
    let rows = || iter::once(TITLES.map(String::from)).chain(pairs.iter().filter_map(table_row));
    let is_empty = rows().nth(1).is_none();
    let widths = rows().fold([0; 12], |widths, row| {
        std::array::from_fn(|column| row[column].chars().count().clamp(widths[column], 40))
    });
    let line = move |row: [String; 12]| {
        let cells = row.iter().zip(widths).enumerate();
        let cells = cells.map(|(column, (cell, width))| match NUMBERS.contains(&column) {
            true => format!("{cell:>width$}"),
            false => format!("{cell:width$}"),
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    let legend = pairs.iter().any(Pair::is_within_noise);
    let legend = legend.then(|| "~ marks a difference that is inside the noise".into());
    rows().skip(usize::from(is_empty)).map(line).chain(legend)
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
        printable(pair.key().kind),
        printable(pair.key().dtype),
        printable(pair.key().quant),
        pair.key().m.to_string(),
        pair.key().n.to_string(),
        significant(a.ms?, 4, 4),
        significant(b.ms?, 4, 4),
        bandwidth(a),
        bandwidth(b),
        format!("{speedup:.3}"),
        marks.map(|(_, mark)| mark).collect::<Vec<_>>().join(" "),
        pair.variant.clone(),
    ])
}

/// What there is to say of a cell that one side lacks, or that failed.
fn leftovers(pair: &Pair) -> impl Iterator<Item = String> {
    let sides = [("A", pair.a, pair.b), ("B", pair.b, pair.a)];
    sides.into_iter().filter_map(|(side, row, partner)| {
        let row = row?;
        let verdict = match (row.ms, partner) {
            (Some(_), Some(_)) => return None,
            (Some(_), None) => format!("only in {side}"),
            (None, Some(_)) => format!("failed in {side}"),
            (None, None) => format!("only in {side}, and failed"),
        };
        let mut parts = vec![verdict, pair.name()];
        if row.ms.is_none() && !row.note.is_empty() {
            parts.push(printable(&row.note));
        }
        Some(parts.join(": "))
    })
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
