//! Finds the table in delimited text: the facts, the header, and the cells of each row by column.

use super::{limits, row::COLUMNS};
use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;
use std::{collections::BTreeMap, rc::Rc};

const DELIMITERS: [u8; 4] = *b"\t;,|";
const REQUIRED: [&str; 6] = ["kind", "dtype", "quant", "M", "N", "ms"];

pub struct Table {
    pub delimiter: u8,
    /// The `# key=value` lines, with their numbers. The first of each key counts.
    pub facts: BTreeMap<String, (usize, String)>,
}

pub struct Record {
    pub line: usize,
    cells: StringRecord,
    header: Rc<Header>,
}

impl Record {
    /// Empty if the file lacks the column.
    pub fn get(&self, column: &str) -> &str {
        let place = self.header.place(column);
        bare(place.and_then(|place| self.cells.get(place)).unwrap_or(""))
    }

    fn check(&self, delimiter: u8) -> Result<()> {
        let (line, found, expected) = (self.line, self.cells.len(), self.header.0.len());
        let holds_a_row = |cell: &str| {
            let delimiters = |text: &str| text.bytes().filter(|&byte| byte == delimiter).count();
            let mut later_lines = cell.lines().skip(1);
            later_lines.any(|text| delimiters(text) >= REQUIRED.len() - 1)
        };
        if self.cells.iter().any(holds_a_row) {
            bail!("line {line}: a quote is not closed, so the rows after it are inside its cell");
        }
        let surplus = || self.cells.iter().skip(expected);
        if delimiter == b',' && surplus().next().is_some() {
            bail!(
                "line {line}: it has {found} cells, and the header {expected}: \
                 a cell with a comma in it, such as a decimal comma, needs quotes"
            );
        }
        if surplus().any(|cell| !bare(cell).is_empty()) {
            bail!("line {line}: it has {found} cells, and the header only {expected}");
        }
        // Editors trim empty cells from the end of a line, but these are never empty.
        let mut filled = REQUIRED.into_iter().chain(["GBs"]);
        match filled.find(|column| self.header.place(column) >= Some(found)) {
            Some(column) => bail!("line {line}: the row ends before its `{column}`"),
            None => Ok(()),
        }
    }
}

/// For each cell of a row, the column that it is, if it is one of ours.
struct Header(Vec<Option<&'static str>>);

impl Header {
    fn new<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        fn letters(name: &str) -> impl Iterator<Item = u8> {
            let kept = name.bytes().filter(u8::is_ascii_alphanumeric);
            kept.map(|letter| letter.to_ascii_lowercase())
        }
        let column = |name| {
            COLUMNS
                .into_iter()
                .find(|ours| letters(ours).eq(letters(name)))
        };
        Self(names.map(column).collect())
    }

    fn place(&self, column: &str) -> Option<usize> {
        self.0.iter().position(|found| *found == Some(column))
    }

    fn missing(&self) -> Vec<&'static str> {
        let required = REQUIRED.into_iter();
        required.filter(|name| self.place(name).is_none()).collect()
    }

    fn check(&self, line: usize) -> Result<()> {
        for column in COLUMNS {
            let times = self.0.iter().filter(|found| **found == Some(column));
            ensure!(
                times.count() < 2,
                "line {line}: the header has `{column}` twice"
            );
        }
        Ok(())
    }
}

/// Hands each row to `visit`.
pub fn parse(text: &str, mut visit: impl FnMut(&Record) -> Result<()>) -> Result<Table> {
    for (line, text) in (1..).zip(text.lines()) {
        let separators = text.bytes().filter(|byte| DELIMITERS.contains(byte));
        let checked = limits::SEPARATORS.check(separators.count());
        checked.with_context(|| format!("line {line}"))?;
    }
    let (lines_before, start, delimiter) = find_header(text)?;
    let mut table = Table {
        delimiter,
        facts: BTreeMap::new(),
    };
    for (line, text) in (1..).zip(text[..start].lines()) {
        table.note_fact(line, text)?;
    }

    let body = &text.as_bytes()[start..];
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true);
    let mut header = Rc::new(Header(Vec::new()));
    for cells in reader.from_reader(body).records() {
        let cells = cells?;
        // A record's position is ahead of any blank lines before it.
        let (byte, line) = cells.position().map_or((0, 1), |at| (at.byte(), at.line()));
        let blank = body[byte as usize..].iter().take_while(|&&b| b == b'\n');
        let line = lines_before + line as usize + blank.count();

        if cells.iter().any(looks_like_header) {
            // Files that were joined have a header each.
            let next = Header::new(cells.iter());
            if next.missing().is_empty() {
                next.check(line)?;
                header = Rc::new(next);
                continue;
            }
        }
        let header = Rc::clone(&header);
        let record = Record {
            line,
            cells,
            header,
        };
        if table.sift(&record)? {
            visit(&record)?;
        }
    }
    Ok(table)
}

impl Table {
    /// Whether `record` is a row, and not a blank line or a fact.
    fn sift(&mut self, record: &Record) -> Result<bool> {
        let cells = record.cells.iter().map(bare).enumerate();
        let mut filled = cells.filter(|(_, cell)| !cell.is_empty());
        let Some((place, first)) = filled.next() else {
            return Ok(false);
        };
        let free_text = !matches!(record.header.0.get(place), Some(Some("kind")));
        let is_a_row = free_text && filled.count() >= REQUIRED.len();
        if first.starts_with('#') && !is_a_row {
            return self.note_fact(record.line, first).map(|()| false);
        }
        ensure!(
            record.header.missing().is_empty(),
            "line {}: a quote in the header is not closed",
            record.line
        );
        record.check(self.delimiter).map(|()| true)
    }

    /// A spreadsheet may have quoted the line, and filled it up with empty cells.
    fn note_fact(&mut self, line: usize, text: &str) -> Result<()> {
        let delimiter = char::from(self.delimiter);
        let mut text = text.trim().trim_matches(delimiter);
        while let Some(rest) = text
            .strip_suffix("\"\"")
            .and_then(|t| t.strip_suffix(delimiter))
        {
            text = rest;
        }
        let quoted = text.strip_prefix('"').and_then(|t| t.strip_suffix('"'));
        let text = quoted.map_or(text.into(), |inner| inner.replace("\"\"", "\""));
        if let Some((key, value)) = text
            .trim()
            .strip_prefix('#')
            .and_then(|t| t.split_once('='))
        {
            let fact = self.facts.entry(key.trim().to_lowercase());
            fact.or_insert((line, value.trim().into()));
        }
        limits::FACTS.check(self.facts.len())
    }
}

/// A cell without the spaces around it, or the `="..."` that keeps it text in a spreadsheet.
fn bare(cell: &str) -> &str {
    let cell = cell.trim();
    let inner = cell.strip_prefix("=\"").and_then(|t| t.strip_suffix('"'));
    inner.unwrap_or(cell)
}

/// A quick test that spares most lines the full one.
fn looks_like_header(text: &str) -> bool {
    let mut words = text.split(|character: char| !character.is_ascii_alphabetic());
    words.any(|word| word.eq_ignore_ascii_case("kind") || word.eq_ignore_ascii_case("dtype"))
}

/// The number of lines and of bytes before the header, and its delimiter.
fn find_header(text: &str) -> Result<(usize, usize, u8)> {
    let mut start = 0;
    let mut nearest = None;
    for (index, line) in text.split_inclusive('\n').enumerate() {
        let delimiters = DELIMITERS.into_iter().chain([b' ']);
        for delimiter in delimiters.filter(|_| looks_like_header(line)) {
            let missing = Header::new(line.split(char::from(delimiter))).missing();
            let cause = match (delimiter, missing.len()) {
                (b' ', 0) => {
                    "has spaces between its columns, not tabs, commas or semicolons".into()
                }
                (_, 0) => return Ok((index, start, delimiter)),
                (_, 1..=3) => format!("has no column `{}`", missing.join("`, `")),
                _ => continue,
            };
            nearest.get_or_insert((index + 1, cause));
        }
        start += line.len();
    }
    match nearest {
        Some((line, cause)) => bail!("line {line}: the header {cause}"),
        None if text.trim().is_empty() => bail!("it is empty"),
        None => bail!(
            "no line is a header, with the columns {}",
            REQUIRED.join(", ")
        ),
    }
}
