//! Writes a result file, a row at a time.

use super::{
    row::{COLUMNS, FORMAT_KEY, FORMAT_VERSION, Metadata, Row},
    text::escape,
};
use anyhow::{Context, Result};
use serde_json::Value;
use std::{
    fs::File,
    io::{self, ErrorKind, Seek, Write},
    path::{Path, PathBuf},
};

/// The syntax of a result file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Tsv,
    Json,
}

impl Format {
    /// JSON for a name that ends in `.json`, else TSV.
    pub fn of(path: &Path) -> Self {
        match path.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("json") => Self::Json,
            _ => Self::Tsv,
        }
    }

    /// A whole file at once, as for standard output.
    pub fn render(self, metadata: &Metadata, rows: &[Row]) -> Result<String> {
        let mut text = self.head(metadata)?;
        for (index, row) in rows.iter().enumerate() {
            text += &self.row(row, index == 0)?;
        }
        Ok(text + self.tail())
    }

    fn head(self, metadata: &Metadata) -> Result<String> {
        if self == Self::Json {
            let metadata = serde_json::to_string(metadata)?;
            return Ok(format!(
                "{{\"{FORMAT_KEY}\":{FORMAT_VERSION},\"metadata\":{metadata},\"rows\":["
            ));
        }
        let facts = metadata.0.iter();
        let facts: String = facts
            .map(|(key, value)| format!("# {key}={}\n", escape(value)))
            .collect();
        let header = COLUMNS.join("\t");
        Ok(format!(
            "# {FORMAT_KEY}={FORMAT_VERSION}\n{facts}{header}\n"
        ))
    }

    fn row(self, row: &Row, first: bool) -> Result<String> {
        if self == Self::Json {
            let separator = if first { "" } else { "," };
            return Ok(format!("{separator}\n{}", serde_json::to_string(row)?));
        }
        let fields = serde_json::to_value(row)?;
        let mut line = csv::WriterBuilder::new()
            .delimiter(b'\t')
            .from_writer(Vec::new());
        line.write_record(COLUMNS.map(|column| cell(column, &fields[column])))?;
        Ok(String::from_utf8(line.into_inner()?)?)
    }

    fn tail(self) -> &'static str {
        match self {
            Self::Tsv => "",
            Self::Json => "\n]}\n",
        }
    }
}

fn cell(column: &str, value: &Value) -> String {
    match value {
        Value::Null if matches!(column, "ms" | "GBs") => "nan".into(),
        Value::Null => String::new(),
        Value::String(text) => escape(text),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        _ => match value.as_f64().filter(|_| value.is_f64()) {
            Some(time) if column.ends_with("ms") => significant(time, 6, 4),
            Some(number) => significant(number, 4, 2),
            None => value.to_string(),
        },
    }
}

/// `value` with at least `digits` significant digits and `decimals` decimals.
pub(super) fn significant(value: f64, digits: usize, decimals: usize) -> String {
    let whole_digits = if value.is_normal() {
        value.abs().log10().floor() as i64 + 1
    } else {
        digits as i64
    };
    let decimals = (digits as i64 - whole_digits).max(decimals as i64) as usize;
    format!("{value:.decimals$}")
}

/// A result file that is whole after every row, so that an interrupted run keeps them.
pub struct Writer {
    path: PathBuf,
    format: Format,
    head: String,
    /// Absent until the first row, if the path is new.
    file: Option<File>,
    started: bool,
}

impl Writer {
    /// Checks that `path` can be written. Nothing there changes before the first row.
    pub fn create(path: &Path, format: Format, metadata: &Metadata) -> Result<Self> {
        let file = match File::options().write(true).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => try_creating(path).map(|()| None),
            opened => opened.map(Some),
        };
        Ok(Self {
            path: path.into(),
            format,
            head: format.head(metadata)?,
            file: file.with_context(|| cannot_write(path))?,
            started: false,
        })
    }

    /// Adds a row. The first one replaces what the file held.
    pub fn write(&mut self, row: &Row) -> Result<()> {
        let line = self.format.row(row, !self.started)?;
        self.append(&line).with_context(|| cannot_write(&self.path))
    }

    fn append(&mut self, line: &str) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            absent => absent.insert(File::create(&self.path)?),
        };
        // A pipe can be neither cut nor rewound, so it gets its tail on drop.
        let seekable = file.metadata()?.is_file();
        if seekable && !self.started {
            file.set_len(0)?;
        }
        let head = if self.started { "" } else { &self.head };
        let tail = if seekable { self.format.tail() } else { "" };
        self.started = true;
        file.write_all([head, line, tail].concat().as_bytes())?;
        if seekable {
            file.seek_relative(-(tail.len() as i64))?;
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some(file) = self.file.as_mut().filter(|_| self.started) {
            // In a regular file these bytes are in place already.
            let _ = file.write_all(self.format.tail().as_bytes());
        }
    }
}

/// Makes the file and takes it away again, keeping any link that leads to it.
fn try_creating(path: &Path) -> io::Result<()> {
    File::options().append(true).create(true).open(path)?;
    std::fs::remove_file(path.canonicalize()?)
}

pub(super) fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
