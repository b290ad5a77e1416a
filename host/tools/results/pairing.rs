//! Pairs the rows of two files.

use super::{
    Row,
    cells::{Key, Variant, grouped},
};

/// A difference this small is an artefact of binary fractions: 0.105 / 0.1 is 1.05.
const ROUNDING: f64 = 1e-9;

/// A row of A and its partner in B. One of them may be absent.
pub struct Pair<'a> {
    /// What tells it from other pairs with its key.
    pub variant: String,
    pub a: Option<&'a Row>,
    pub b: Option<&'a Row>,
}

impl Pair<'_> {
    pub fn key(&self) -> Key<'_> {
        Key::of(self.a.or(self.b).expect("a pair has a row"))
    }

    /// A's time over B's, if both have one.
    pub fn speedup(&self) -> Option<f64> {
        Some(self.a?.ms? / self.b?.ms?)
    }

    /// Whether the times differ by no more than the larger spread. With no spread they do not.
    pub fn is_within_noise(&self) -> bool {
        let rows = [self.a, self.b].into_iter().flatten();
        let noise = rows.filter_map(|row| row.spread_percent).reduce(f64::max);
        let gap = self.speedup().map(|ratio| ratio.max(ratio.recip()) - 1.0);
        gap.zip(noise)
            .is_some_and(|(gap, noise)| gap <= noise / 100.0 + ROUNDING)
    }

    pub fn name(&self) -> String {
        match self.variant.as_str() {
            "" => self.key().to_string(),
            variant => format!("{} ({variant})", self.key()),
        }
    }
}

pub fn is_below(speedup: f64, limit: f64) -> bool {
    speedup < limit - ROUNDING
}

/// Every row is in a pair, in A's order of keys and then B's.
///
/// Partners agree on each further column that both have. If each file ran a cell in one way only,
/// that way may differ, so that a tuned run can be compared with an untuned one.
pub fn pair<'a>(a: &[&'a Row], b: &[&'a Row]) -> Vec<Pair<'a>> {
    let sides = [a, b].map(|rows| grouped(rows.iter().copied(), |row| Key::of(row)));
    let [of_a, of_b] = &sides;
    let keys = of_a
        .keys()
        .chain(of_b.keys().filter(|&key| !of_a.contains_key(key)));
    let pairs = keys.flat_map(|key| {
        let [a, b] = [of_a, of_b].map(|side| side.get(key).map_or(&[][..], Vec::as_slice));
        pair_within(a, b)
    });
    pairs.collect()
}

fn pair_within<'a>(a: &[&'a Row], b: &[&'a Row]) -> Vec<Pair<'a>> {
    let (in_a, in_b) = (Variant::varying(a), Variant::varying(b));
    let clash = |variant: Variant, x: &Row, y: &Row| {
        let values = variant.of(x).zip(variant.of(y));
        values.is_some_and(|(x, y)| x != y)
    };
    let deciding = Variant::ALL.into_iter().filter(|&variant| {
        let across = a.first().zip(b.first());
        let across = across.is_some_and(|(x, y)| clash(variant, x, y));
        in_a.contains(&variant)
            || in_b.contains(&variant)
            || (across && variant.changes_the_problem())
    });
    let deciding: Vec<_> = deciding.collect();
    let agree = |x: &Row, y: &Row| !deciding.iter().any(|&variant| clash(variant, x, y));
    let new = |a: Option<&'a Row>, b: Option<&'a Row>| {
        let descriptions = [a, b].into_iter().flatten();
        let descriptions = descriptions.map(|row| Variant::describe(&deciding, row));
        let variant = descriptions.max_by_key(String::len).unwrap_or_default();
        Pair { variant, a, b }
    };

    let mut pairs = Vec::new();
    for &x in a {
        let before = pairs.len();
        let partners = b.iter().filter(|y| agree(x, y));
        pairs.extend(partners.map(|&y| new(Some(x), Some(y))));
        if pairs.len() == before {
            pairs.push(new(Some(x), None));
        }
    }
    let alone = b.iter().filter(|y| !a.iter().any(|x| agree(x, y)));
    pairs.extend(alone.map(|&y| new(None, Some(y))));
    pairs
}

/// Of the speedups, if there is one.
pub fn geomean(pairs: &[Pair]) -> Option<f64> {
    let logarithms: Vec<_> = pairs
        .iter()
        .filter_map(Pair::speedup)
        .map(f64::ln)
        .collect();
    let mean = logarithms.iter().sum::<f64>() / logarithms.len() as f64;
    Some(mean.exp()).filter(|mean| !mean.is_nan())
}
