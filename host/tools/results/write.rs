//! Writes a result file, a row at a time.

use super::{
    output::Output,
    row::{COLUMNS, FORMAT_KEY, FORMAT_VERSION, Metadata, Row},
    text::escape,
};
use anyhow::Result;
use serde_json::Value;
use std::path::Path;

/// The syntax of a result file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Tsv,
    Csv,
    Json,
}

impl Format {
    /// By the name: `.json`, `.csv`, or else TSV.
    pub fn of(path: &Path) -> Self {
        match path.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("json") => Self::Json,
            Some(extension) if extension.eq_ignore_ascii_case("csv") => Self::Csv,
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
        let mut head = format!("# {FORMAT_KEY}={FORMAT_VERSION}\n");
        for (key, value) in &metadata.0 {
            let fact = format!("# {key}={}", escape(value));
            head += &match self {
                // It may hold a comma, but never a tab.
                Self::Csv => self.line(&[fact])?,
                _ => fact + "\n",
            };
        }
        Ok(head + &self.line(&COLUMNS)?)
    }

    fn row(self, row: &Row, first: bool) -> Result<String> {
        if self == Self::Json {
            let separator = if first { "" } else { "," };
            return Ok(format!("{separator}\n{}", serde_json::to_string(row)?));
        }
        let fields = serde_json::to_value(row)?;
        self.line(&COLUMNS.map(|column| cell(column, &fields[column])))
    }

    fn line(self, cells: &[impl AsRef<[u8]>]) -> Result<String> {
        let mut line = csv::WriterBuilder::new()
            .delimiter(if self == Self::Csv { b',' } else { b'\t' })
            .from_writer(Vec::new());
        line.write_record(cells)?;
        Ok(String::from_utf8(line.into_inner()?)?)
    }

    fn tail(self) -> &'static str {
        match self {
            Self::Tsv | Self::Csv => "",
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

/// A result file that is whole after every row, so that a run that is interrupted, or fills the
/// disk, keeps them.
pub struct Writer {
    output: Output,
    format: Format,
    head: String,
    /// Where the rows end and the tail begins. It is 0 before the first row.
    end: u64,
}

impl Writer {
    /// Checks that `path` can be written, and keeps other runs from it. What it holds stays until
    /// the first row.
    pub fn create(path: &Path, format: Format, metadata: &Metadata) -> Result<Self> {
        Ok(Self {
            output: Output::claim(path)?,
            format,
            head: format.head(metadata)?,
            end: 0,
        })
    }

    /// Adds a row. The first one replaces what the file held. After an error the file is as it was.
    pub fn write(&mut self, row: &Row) -> Result<()> {
        let is_first = self.end == 0;
        let head = if is_first { &self.head } else { "" };
        let text = head.to_owned() + &self.format.row(row, is_first)?;
        // A pipe cannot be rewound, so it gets its tail on drop.
        let tail = if self.output.is_regular() {
            self.format.tail()
        } else {
            ""
        };
        self.output
            .replace_from(self.end, &[&text, tail].concat())?;
        self.end += text.len() as u64;
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.end > 0 && !self.output.is_regular() {
            let _ = self.output.replace_from(self.end, self.format.tail());
        }
    }
}
