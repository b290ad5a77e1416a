//! Reads the JSON form of a result file, with errors that name the row and the field.

use super::{Metadata, Row, limits};
use anyhow::{Result, anyhow};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error, MapAccess, SeqAccess, Visitor},
};
use serde_path_to_error::Segment;
use std::fmt;

#[derive(Deserialize)]
pub struct Version {
    pub rowfuse_format: u64,
}

#[derive(Deserialize)]
pub struct Contents {
    #[serde(default, deserialize_with = "facts")]
    pub metadata: Metadata,
    #[serde(deserialize_with = "rows")]
    pub rows: Vec<Row>,
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let mut reader = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let places = error.path().iter().filter_map(|segment| match segment {
            Segment::Seq { index } => Some(format!("row {}: ", index + 1)),
            Segment::Map { key } if key != "rows" || error.path().iter().len() == 1 => {
                Some(format!("`{}`: ", super::printable(key)))
            }
            _ => None,
        });
        anyhow!("{}{}", places.collect::<String>(), error.inner())
    })?;
    reader.end()?;
    Ok(value)
}

/// Stops at the limit, before the memory is spent.
fn rows<'de, D: Deserializer<'de>>(reader: D) -> Result<Vec<Row>, D::Error> {
    struct Rows;
    impl<'de> Visitor<'de> for Rows {
        type Value = Vec<Row>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a list of rows")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Row>, A::Error> {
            let mut rows = Vec::new();
            while let Some(row) = list.next_element()? {
                rows.push(row);
                limits::ROWS.check(rows.len()).map_err(Error::custom)?;
            }
            rows.shrink_to_fit();
            Ok(rows)
        }
    }
    reader.deserialize_seq(Rows)
}

fn facts<'de, D: Deserializer<'de>>(reader: D) -> Result<Metadata, D::Error> {
    struct Facts;
    impl<'de> Visitor<'de> for Facts {
        type Value = Metadata;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("an object of texts")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Metadata, A::Error> {
            let mut facts = Metadata::default();
            while let Some((key, value)) = object.next_entry()? {
                facts.0.insert(key, value);
                limits::FACTS.check(facts.0.len()).map_err(Error::custom)?;
            }
            Ok(facts)
        }
    }
    reader.deserialize_map(Facts)
}
