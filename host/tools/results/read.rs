//! Reads result files: ours, the original tool's, and either after a spreadsheet or an editor.

use super::{
    decode::decode,
    json::{self, Contents, Version},
    limits::{self, MAX_BYTES},
    number::Locale,
    row::{FORMAT_KEY, FORMAT_VERSION, Metadata, Row},
    table::{self, Record},
    text::unescape,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::{fs::File, io::Read, path::Path};

/// The contents of a result file.
#[derive(Clone, Debug, PartialEq)]
pub struct ResultFile {
    pub metadata: Metadata,
    /// At least one. A time, where there is one, is finite and above 0.
    pub rows: Vec<Row>,
    /// Where each row is, such as `line 12`.
    pub places: Vec<String>,
}

impl ResultFile {
    /// An error names the file, and the line if one is at fault.
    pub fn open(path: &Path) -> Result<Self> {
        let parsed = read_limited(path).and_then(|bytes| Self::parse(&bytes));
        parsed.with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = decode(bytes)?;
        let mut file = if text.trim_start().starts_with('{') {
            from_json(&text)?
        } else {
            from_table(&text)?
        };
        ensure!(!file.rows.is_empty(), "it has no rows");
        for (row, place) in file.rows.iter_mut().zip(&file.places) {
            normalise(row).with_context(|| place.clone())?;
        }
        Ok(file)
    }
}

fn read_limited(path: &Path) -> Result<Vec<u8>> {
    const TOO_LARGE: &str = "it is over 64 MB, the limit for a result file";
    let file = File::open(path)?;
    ensure!(file.metadata()?.len() <= MAX_BYTES, TOO_LARGE);
    // A pipe does not know its length.
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, TOO_LARGE);
    Ok(bytes)
}

fn check_version(version: &str) -> Result<()> {
    match version.parse() {
        Ok(1..=FORMAT_VERSION) => Ok(()),
        _ => bail!("its format is {version:?}, and this rowfuse reads up to {FORMAT_VERSION}"),
    }
}

fn from_json(text: &str) -> Result<ResultFile> {
    let Version { rowfuse_format } = json::parse(text)?;
    check_version(&rowfuse_format.to_string())?;
    let Contents { metadata, rows } = json::parse(text)?;
    Ok(ResultFile {
        metadata,
        places: (1..=rows.len()).map(|row| format!("row {row}")).collect(),
        rows,
    })
}

fn from_table(text: &str) -> Result<ResultFile> {
    // A number's meaning may rest on a later one. Two passes spare keeping every cell until then.
    let (mut locale, mut count) = (Locale::default(), 0);
    let mut table = table::parse(text, |record| {
        locale.learn(record.get("ms"));
        locale.learn(record.get("GBs"));
        count += 1;
        limits::ROWS.check(count)
    })?;
    let locale = locale.separated_by(table.delimiter);
    let version = table.facts.remove(FORMAT_KEY);
    if let Some((line, version)) = &version {
        check_version(version).with_context(|| format!("line {line}"))?;
    }
    // The original tool escapes nothing.
    let plain = if version.is_some() {
        unescape
    } else {
        str::to_owned
    };
    let (mut rows, mut places) = (Vec::with_capacity(count), Vec::with_capacity(count));
    table::parse(text, |record| {
        let place = format!("line {}", record.line);
        rows.push(row_of(record, locale, plain).with_context(|| place.clone())?);
        places.push(place);
        Ok(())
    })?;
    let facts = table.facts.into_iter();
    Ok(ResultFile {
        metadata: Metadata(facts.map(|(key, (_, text))| (key, plain(&text))).collect()),
        rows,
        places,
    })
}

fn row_of(record: &Record, locale: Locale, plain: fn(&str) -> String) -> Result<Row> {
    let blame = |column: &str, cause| {
        let shown: String = record.get(column).chars().take(40).collect();
        anyhow!("`{column}` {cause} (it is {shown:?})")
    };
    let text = |column| plain(record.get(column));
    let figure = |column: &str| {
        let cell = record.get(column);
        let percent = cell
            .strip_suffix('%')
            .filter(|_| column.ends_with("percent"));
        let figure = locale.figure(percent.unwrap_or(cell).trim_end());
        figure.map_err(|cause| blame(column, cause))
    };
    let count = |column| {
        let count = locale.count(record.get(column));
        count.map_err(|cause| blame(column, cause))
    };
    let size = |column| count(column)?.ok_or_else(|| blame(column, anyhow!("is missing")));
    Ok(Row {
        kind: text("kind"),
        tag: text("tag"),
        dtype: text("dtype"),
        quant: text("quant"),
        m: size("M")?,
        n: size("N")?,
        ms: figure("ms")?,
        gbs: figure("GBs")?,
        note: text("note"),
        suite: text("suite"),
        weight_dtype: text("weight_dtype"),
        timing: text("timing"),
        tuned: yes_or_no(record.get("tuned")).map_err(|cause| blame("tuned", cause))?,
        ceiling_ms: figure("ceiling_ms")?,
        ceiling_percent: figure("ceiling_percent")?,
        spread_percent: figure("spread_percent")?,
        gflops: figure("GFLOPs")?,
        plan: text("plan"),
        extra_bytes: count("extra_bytes")?,
        baseline_ms: figure("baseline_ms")?,
        baseline_extra_bytes: count("baseline_extra_bytes")?,
    })
}

fn yes_or_no(text: &str) -> Result<Option<bool>> {
    match text.to_lowercase().as_str() {
        "" => Ok(None),
        "yes" | "y" | "true" | "1" => Ok(Some(true)),
        "no" | "n" | "false" | "0" => Ok(Some(false)),
        _ => bail!("is neither yes nor no"),
    }
}

/// Gives each name one spelling, and leaves only figures that can be divided by.
fn normalise(row: &mut Row) -> Result<()> {
    for name in [
        &mut row.kind,
        &mut row.quant,
        &mut row.suite,
        &mut row.timing,
    ] {
        *name = name.trim().to_lowercase();
    }
    for name in [&mut row.dtype, &mut row.weight_dtype] {
        let lower = name.trim().to_lowercase();
        *name = match lower.trim_start_matches("torch.") {
            "bf16" => "bfloat16",
            "f16" | "fp16" | "half" => "float16",
            "f32" | "fp32" | "float" => "float32",
            other => other,
        }
        .into();
    }
    if matches!(row.quant.as_str(), "" | "-") {
        row.quant = "none".into();
    }
    for (column, name) in [("kind", &row.kind), ("dtype", &row.dtype)] {
        ensure!(
            name.starts_with(char::is_alphanumeric),
            "`{column}` is not a name: a total or a remark needs # at the start of its line"
        );
    }

    let unusable = |ms: &f64| *ms == 0.0 || ms.is_infinite();
    if let Some(ms) = row.ms.filter(unusable).filter(|_| row.note.is_empty()) {
        row.note = format!("its time is {ms}");
    }
    let figures = [
        ("ms", &mut row.ms),
        ("GBs", &mut row.gbs),
        ("ceiling_ms", &mut row.ceiling_ms),
        ("spread_percent", &mut row.spread_percent),
    ];
    for (column, figure) in figures {
        if let Some(value) = figure.filter(|value| *value < 0.0) {
            bail!("`{column}` is negative (it is {value})");
        }
        figure.take_if(|value| value.is_infinite() || (column.ends_with("ms") && unusable(value)));
    }
    Ok(())
}
