//! Pairs the rows of two files.

use super::{
    Row,
    cells::{Key, Variant, group_by},
};

/// A difference this small is an artefact of binary fractions: 0.105 / 0.1 is 1.05.
const ROUNDING: f64 = 1e-9;

/// A row of A and its partner in B. One of them may be absent.
pub struct Pair<'a> {
    pub key: Key<'a>,
    /// What tells it from other pairs with this key.
    pub variant: String,
    pub a: Option<&'a Row>,
    pub b: Option<&'a Row>,
}

impl Pair<'_> {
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
            "" => self.key.to_string(),
            variant => format!("{} ({variant})", self.key),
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
    let sides = a.iter().map(|&row| (row, 0));
    let sides = sides.chain(b.iter().map(|&row| (row, 1)));
    let groups = group_by(sides, |&(row, _)| Key::of(row));
    let pairs = groups.into_iter().flat_map(|(key, rows)| {
        let [a, b] = [0, 1].map(|side| {
            let of_side = rows.iter().filter(|(_, found)| *found == side);
            of_side.map(|(row, _)| *row).collect::<Vec<_>>()
        });
        pair_within(key, &a, &b)
    });
    pairs.collect()
}

fn pair_within<'a>(key: Key<'a>, a: &[&'a Row], b: &[&'a Row]) -> Vec<Pair<'a>> {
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
        Pair { key, variant, a, b }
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
