//! The host's picture of a case's memory: every operand, with guard zones between them.

use crate::spec::{Case, Inputs, Role, reach, reference::encode, row_offset};
use anyhow::{Result, bail};
use rowfuse_ops::Extent;
use std::{collections::BTreeMap, ops::Range};

/// The least size of a guard zone, and the alignment of an allocation.
const GUARD: usize = 256;

/// The bytes of every output but the workspace, row after row.
pub(super) type Outputs = BTreeMap<Role, Vec<u8>>;

pub(super) struct Image<'a> {
    case: &'a Case,
    pub bytes: Vec<u8>,
    /// For each operand that owns memory: from an aligned place to the end of its last element.
    pub regions: BTreeMap<Role, Range<usize>>,
}

impl<'a> Image<'a> {
    /// Every byte that holds no input is `poison`.
    pub fn new(case: &'a Case, inputs: &Inputs, poison: u8) -> Self {
        let roles = case.roles();
        let mut regions = BTreeMap::new();
        let mut start = GUARD;
        for &owner in roles.iter().filter(|&&role| case.host(role).0 == role) {
            let shape = case.shape(owner);
            let (below, above) = reach(&shape);
            let guests = roles.iter().map(|&role| case.host(role));
            let overhang = guests.filter_map(|(host, after)| (host == owner).then_some(after));
            let len = case.operands[&owner].shift + below + above + overhang.max().unwrap_or(0);
            let end = start + len * shape.dtype.size();
            regions.insert(owner, start..end);
            start = end.next_multiple_of(GUARD) + GUARD;
        }

        let mut image = Self {
            case,
            bytes: vec![poison; start],
            regions,
        };
        for role in roles {
            let Some(values) = inputs.get(role) else {
                continue;
            };
            let encoded = encode(case.shape(role).dtype, values);
            let mut rest = encoded.as_slice();
            for run in image.runs(role) {
                let (next, after) = rest.split_at(run.len());
                image.bytes[run].copy_from_slice(next);
                rest = after;
            }
        }
        image
    }

    /// The place of an operand's first element.
    pub fn origin(&self, role: Role) -> usize {
        self.regions[&self.case.host(role).0].start + self.case.lead_bytes(role)
    }

    /// Takes the outputs from the memory `after` a call, and checks that nothing else has changed.
    pub fn outputs(&self, mut after: Vec<u8>) -> Result<Outputs> {
        let mut outputs = Outputs::new();
        let roles = self.case.roles().into_iter();
        for role in roles.filter(|&role| self.case.is_output(role)) {
            let output = outputs.entry(role).or_default();
            for run in self.runs(role) {
                output.extend_from_slice(&after[run.clone()]);
                after[run.clone()].copy_from_slice(&self.bytes[run]);
            }
        }
        outputs.retain(|role, _| self.case.extent(role) != Extent::Workspace);
        self.check_unchanged(&after)?;
        Ok(outputs)
    }

    pub fn check_unchanged(&self, after: &[u8]) -> Result<()> {
        let Some(place) = first_difference(&self.bytes, after) else {
            return Ok(());
        };
        let distance =
            |region: &Range<usize>| place.abs_diff(place.clamp(region.start, region.end));
        let nearest = self
            .regions
            .iter()
            .min_by_key(|(_, region)| distance(region));
        let (&role, _) = nearest.expect("every case has operands");
        bail!(
            "a stray write: byte {} from the start of {role} went from {:#04x} to {:#04x}",
            place as i64 - self.origin(role) as i64,
            self.bytes[place],
            after[place],
        )
    }

    /// The stretches of consecutive bytes that hold an operand's elements, in order.
    fn runs(&self, role: Role) -> impl Iterator<Item = Range<usize>> + use<> {
        let (shape, origin) = (self.case.shape(role), self.origin(role) as i64);
        let size = shape.dtype.size();
        let (runs_per_row, run_len) = match shape.column_stride {
            1 if shape.columns > 0 => (1, shape.columns),
            _ => (shape.columns, 1),
        };
        (0..shape.total_rows() * runs_per_row).map(move |run| {
            let column = (run % runs_per_row) as i64;
            let offset = row_offset(&shape, run / runs_per_row) + column * shape.column_stride;
            let start = (origin + offset * size as i64) as usize;
            start..start + run_len * size
        })
    }
}

pub(super) fn first_difference(one: &[u8], other: &[u8]) -> Option<usize> {
    if one == other {
        return None;
    }
    let differing = one.iter().zip(other).position(|(one, other)| one != other);
    differing.or(Some(one.len().min(other.len())))
}
