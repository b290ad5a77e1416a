//! `rowfuse plot`: gathers what the figure shows. `draw` lays it out.

use super::{
    ResultFile, Row,
    cells::{Key, Variant, distinct_rows, group_by},
    draw::{Cell, Figure, Group, MAX_SERIES, draw},
    limits,
    output::Output,
    print_warnings,
};
use crate::tools::console::Console;
use anyhow::{Context, Result, ensure};
use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

const MAX_CELLS: usize = 2000;

#[derive(clap::Args)]
pub struct PlotArgs {
    /// Result files. Each tag in each file is a series, and the first one is drawn as bars
    #[arg(required = true)]
    pub files: Vec<PathBuf>,
    /// The SVG to write [default: the first file's name, with .svg]
    #[arg(short, long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Draw only these tags, in this order
    #[arg(long = "tag", value_name = "TAG")]
    pub tags: Vec<String>,
    /// Draw each bandwidth in percent of its cell's ceiling, which keeps small cells legible
    #[arg(long)]
    pub percent: bool,
    /// The figure's title
    #[arg(long, default_value = "Bandwidth by shape")]
    pub title: String,
}

/// A row, and the series that it belongs to.
struct Point<'a> {
    series: usize,
    row: &'a Row,
}

pub fn plot(args: &PlotArgs) -> Result<ExitCode> {
    let mut files = Vec::new();
    for path in &args.files {
        files.push(ResultFile::open(path)?);
        let rows = files.iter().map(|file| file.rows.len()).sum();
        limits::ROWS.check(rows).context("in the files together")?;
    }
    let out = args.out.clone();
    let out = out.unwrap_or_else(|| args.files[0].with_extension("svg"));
    let replaces = |path: &PathBuf| same_file(path, &out);
    ensure!(
        !args.files.iter().any(replaces),
        "{} is one of the result files",
        out.display()
    );

    let mut warnings = Vec::new();
    let extension = out.extension().unwrap_or_default();
    if !extension.is_empty() && !extension.eq_ignore_ascii_case("svg") {
        warnings.push(format!(
            "{} is written as an SVG, whatever its name",
            out.display()
        ));
    }
    let figure = gather(args, &files, &mut warnings)?;
    print_warnings(&warnings);
    write_svg(&out, &draw(&figure)?)?;
    // The SVG itself may be going to standard output.
    if out.is_file() && !same_file(&out, Path::new("/dev/stdout")) {
        Console::default().print(&format!("wrote {}", out.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Replaces nothing but a figure. After `plot -o *.tsv` the output is a result file, and one with a
/// bad line or a newer format cannot be told from any other text.
fn write_svg(path: &Path, svg: &str) -> Result<()> {
    let mut output = Output::claim(path)?;
    let start = output.read(0, 4096)?;
    let start = String::from_utf8_lossy(&start);
    let start = start.trim_start_matches('\u{feff}').trim_start();
    ensure!(
        start.is_empty() || (start.starts_with('<') && start.contains("<svg")),
        "{} is not an SVG, and may hold results: remove it, or give another --out",
        path.display()
    );
    output.replace_from(0, svg)
}

fn same_file(a: &Path, b: &Path) -> bool {
    matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
}

fn gather(args: &PlotArgs, files: &[ResultFile], warnings: &mut Vec<String>) -> Result<Figure> {
    let devices = files.iter().filter_map(|file| file.metadata.get("device"));
    let devices: Vec<_> = group_by(devices, |name| *name)
        .into_iter()
        .map(|(name, _)| name)
        .collect();
    if devices.len() > 1 {
        warnings.push(format!("the devices differ: {}", devices.join(", ")));
    }
    let (series, points) = split_into_series(args, files, devices.len() > 1, warnings)?;
    let count = series.len();
    ensure!(
        count <= MAX_SERIES,
        "there are {count} series, and room for {MAX_SERIES}: choose with --tag"
    );

    let cells = group_by(points, |point| Key::of(point.row));
    let count = cells.len();
    ensure!(
        count <= MAX_CELLS,
        "there are {count} cells, and room for {MAX_CELLS}"
    );
    let groups = group_by(cells, |(key, _)| (key.kind, key.quant, key.dtype));
    let groups = groups
        .into_iter()
        .map(|((kind, quant, dtype), cells)| Group {
            title: match quant {
                "none" => format!("{kind}, {dtype}"),
                _ => format!("{kind}, {dtype} to {quant}"),
            },
            cells: cells
                .iter()
                .map(|(key, points)| cell(key, points, args.percent))
                .collect(),
        });
    let figure = Figure {
        title: args.title.clone(),
        subtitle: devices.join("; "),
        unit: if args.percent {
            "% of the ceiling"
        } else {
            "GB/s"
        },
        series,
        groups: groups.collect(),
    };
    let needs = if args.percent { "a ceiling and " } else { "" };
    let drawable = figure.cells().any(|cell| !cell.values.is_empty());
    ensure!(
        drawable,
        "there is nothing to draw: no cell has {needs}a bandwidth"
    );
    Ok(figure)
}

/// The names of the series, and all their rows. A series has at most one row for each [`Key`].
fn split_into_series<'a>(
    args: &PlotArgs,
    files: &'a [ResultFile],
    name_devices: bool,
    warnings: &mut Vec<String>,
) -> Result<(Vec<String>, Vec<Point<'a>>)> {
    let mut rows = Vec::new();
    for (index, (file, path)) in files.iter().zip(&args.files).enumerate() {
        let distinct = distinct_rows(file, &path.display().to_string(), warnings);
        let distinct = distinct.into_iter().map(|(row, _)| row);
        for ((tag, _), same) in group_by(distinct, |&row| (row.tag.as_str(), Key::of(row))) {
            let varying = Variant::varying(&same);
            // The untuned rows belong with those that have no tuned twin.
            let variant = |row: &Row| {
                let mut shown = varying.clone();
                shown.retain(|&variant| variant != Variant::Tuned || row.tuned == Some(true));
                Variant::describe(&shown, row)
            };
            rows.extend(same.iter().map(|&row| ((index, tag, variant(row)), row)));
        }
    }
    let mut series = group_by(rows, |(series, _)| series.clone());
    for tag in &args.tags {
        let found = series.iter().any(|((_, found, _), _)| found == tag);
        ensure!(found, "no row has the tag {tag:?}");
    }
    let rank = |tag| args.tags.iter().position(|chosen| chosen == tag);
    series.retain(|((_, tag, _), _)| args.tags.is_empty() || rank(*tag).is_some());
    series.sort_by_key(|((_, tag, _), _)| rank(*tag));

    let names = series
        .iter()
        .take(MAX_SERIES + 1)
        .map(|((file, tag, variant), _)| {
            let shared = series
                .iter()
                .any(|((other, same, _), _)| same == tag && other != file);
            let path = (shared || tag.is_empty()).then(|| args.files[*file].to_string_lossy());
            let device = files[*file].metadata.get("device").filter(|_| name_devices);
            let parts = [Some(*tag), path.as_deref(), Some(variant), device];
            let parts = parts.into_iter().flatten().filter(|part| !part.is_empty());
            parts.collect::<Vec<_>>().join(", ")
        });
    let names = names.collect();
    let points = series
        .into_iter()
        .enumerate()
        .flat_map(|(series, (_, rows))| {
            rows.into_iter().map(move |(_, row)| Point { series, row })
        });
    Ok((names, points.collect()))
}

/// `points` are in order of series, so the ceiling is the first series' if it has one.
fn cell(key: &Key, points: &[Point], percent: bool) -> Cell {
    let ceiling_of = |row: &Row| Some(row.gbs? * row.ms? / row.ceiling_ms?);
    let ceiling = points.iter().find_map(|point| ceiling_of(point.row));
    let ceiling = ceiling.filter(|ceiling| ceiling.is_normal());
    let scale = if percent {
        ceiling.map(|ceiling| 100.0 / ceiling)
    } else {
        Some(1.0)
    };
    let value = |row: &Row| Some(row.ms.and(row.gbs)? * scale?).filter(|value| value.is_finite());

    let first = points
        .iter()
        .find(|point| point.series == 0)
        .map(|point| point.row);
    let none_ran = points.iter().all(|point| point.row.ms.is_none());
    let remark = match first.or(none_ran.then(|| points[0].row)) {
        Some(row) if row.ms.is_none() && row.note.is_empty() => "failed".into(),
        Some(row) if row.ms.is_none() => format!("failed: {}", row.note),
        Some(_) if scale.is_none() => "no ceiling".into(),
        _ => String::new(),
    };
    Cell {
        label: format!("{}x{}", key.m, key.n),
        values: points
            .iter()
            .filter_map(|point| Some((point.series, value(point.row)?)))
            .collect(),
        ceiling: ceiling.zip(scale).map(|(ceiling, scale)| ceiling * scale),
        percent: first.and_then(|row| Some(100.0 * row.ms.and(row.gbs)? / ceiling?)),
        remark,
    }
}
