//! What makes two rows the same cell of the benchmark.

use super::{ResultFile, Row, printable};
use indexmap::IndexMap;
use std::{fmt, hash::Hash};

/// The standard columns that name a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key<'a> {
    pub kind: &'a str,
    pub dtype: &'a str,
    pub quant: &'a str,
    pub m: u64,
    pub n: u64,
}

impl<'a> Key<'a> {
    pub fn of(row: &'a Row) -> Self {
        Self {
            kind: &row.kind,
            dtype: &row.dtype,
            quant: &row.quant,
            m: row.m,
            n: row.n,
        }
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = printable(&[self.kind, self.dtype, self.quant].join(" "));
        write!(formatter, "{names} {}x{}", self.m, self.n)
    }
}

/// A further column that can tell apart the rows of one [`Key`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Variant {
    Suite,
    Weight,
    Timing,
    Tuned,
}

impl Variant {
    pub const ALL: [Self; 4] = [Self::Suite, Self::Weight, Self::Timing, Self::Tuned];

    /// The row's value, if it has one.
    pub fn of(self, row: &Row) -> Option<&str> {
        let value = match self {
            Self::Suite => &row.suite,
            Self::Weight => &row.weight_dtype,
            Self::Timing => &row.timing,
            Self::Tuned if row.tuned? => "tuned",
            Self::Tuned => "untuned",
        };
        Some(value).filter(|value| !value.is_empty())
    }

    /// Whether it changes what is computed, and not just how that is run or timed.
    pub fn changes_the_problem(self) -> bool {
        matches!(self, Self::Suite | Self::Weight)
    }

    /// Those in which `rows` differ.
    pub fn varying(rows: &[&Row]) -> Vec<Self> {
        let differs = |variant: &Self| {
            rows.windows(2)
                .any(|two| variant.of(two[0]) != variant.of(two[1]))
        };
        Self::ALL.into_iter().filter(differs).collect()
    }

    /// The row's values of `variants`, for people.
    pub fn describe(variants: &[Self], row: &Row) -> String {
        let words = variants.iter().filter_map(|&variant| {
            let suffix = if variant == Self::Weight {
                " weight"
            } else {
                ""
            };
            Some(printable(variant.of(row)?) + suffix)
        });
        words.collect::<Vec<_>>().join(", ")
    }
}

/// Groups `items` by `key`, in order of first appearance.
pub fn group_by<T, K: Eq + Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    grouped(items, key).into_iter().collect()
}

/// The same as a map.
pub fn grouped<T, K: Eq + Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> IndexMap<K, Vec<T>> {
    let mut groups = IndexMap::new();
    for item in items {
        // Most groups have one item, and a `Vec` would make room for four.
        let group = groups.entry(key(&item));
        group.or_insert_with(|| Vec::with_capacity(1)).push(item);
    }
    groups.shrink_to_fit();
    groups
}

/// All that names a row, apart from its tag.
pub fn identity(row: &Row) -> (Key<'_>, [Option<&str>; 4]) {
    (Key::of(row), Variant::ALL.map(|variant| variant.of(row)))
}

/// The file's rows with their places. Of a cell that is repeated under one tag only the last row is
/// kept, and `warnings` says so.
pub fn distinct_rows<'a>(
    file: &'a ResultFile,
    name: &str,
    warnings: &mut Vec<String>,
) -> Vec<(&'a Row, &'a str)> {
    let rows = file.rows.iter().zip(file.places.iter().map(String::as_str));
    let groups = group_by(rows, |&(row, _)| (identity(row), &row.tag));
    let last_rows = groups.into_iter().map(|(((key, _), _), repeats)| {
        let (first, last) = (repeats[0], repeats[repeats.len() - 1]);
        if repeats.len() > 1 {
            warnings.push(format!(
                "{name}: {} repeats {key} from {}; the last of them is used",
                last.1, first.1
            ));
        }
        last
    });
    last_rows.collect()
}
