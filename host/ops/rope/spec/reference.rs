//! A rotation of every head, with its norm.

use super::Rotation;
use crate::{
    DType, Norm,
    ops::norm::spec::{EPS, NormDefinition},
    spec::{
        Case, Expected, Inputs, Role,
        reference::{Approx, Sum, round},
    },
};

/// The operands of the queries, or of the keys.
pub struct Side {
    pub x: Role,
    pub y: Role,
    pub dy: Role,
    pub dx: Role,
    pub weight: Role,
    pub dweight: Role,
}

pub const SIDES: [Side; 2] = [
    Side {
        x: "q",
        y: "q_out",
        dy: "dq_out",
        dx: "dq",
        weight: "q_weight",
        dweight: "dq_weight",
    },
    Side {
        x: "k",
        y: "k_out",
        dy: "dk_out",
        dx: "dk",
        weight: "k_weight",
        dweight: "dk_weight",
    },
];

/// One head of one token.
struct Head<'a> {
    side: usize,
    x: Option<&'a [f64]>,
    dy: Option<&'a [f64]>,
    tables: [&'a [f64]; 2],
    norm: Option<NormDefinition<'a>>,
    /// Among the statistics.
    place: usize,
}

/// In the order of the statistics. It leaves out the queries that are not at hand.
fn heads<'a>(case: &Case, inputs: &'a Inputs) -> impl Iterator<Item = Head<'a>> + use<'a> {
    let (rotation, dtype, table) = (Rotation::of(case), case.dtype, case.shape("cos"));
    let [queries, keys] = rotation.heads_of(case);
    (0..case.rows / queries * (queries + keys)).filter_map(move |place| {
        let (token, head) = (place / (queries + keys), place % (queries + keys));
        let side = usize::from(head >= queries);
        let row = |role| match side {
            0 => inputs.row(role, token * queries + head),
            _ => inputs
                .get(role)?
                .chunks(inputs.columns)
                .nth(token * keys + head - queries),
        };
        let (x, dy) = (row(SIDES[side].x), row(SIDES[side].dy));
        let position = token % table.total_rows() * table.columns;
        let tables = ["cos", "sin"].map(|role| &inputs.values[role][position..][..table.columns]);
        let norm = inputs.get(SIDES[side].weight).map(|weight| NormDefinition {
            weight: Some(weight),
            weight_offset: rotation.offset,
            rounding: rotation.rounding,
            ..NormDefinition::new(Norm::Rms, dtype, EPS)
        });
        x.or(dy).map(|_| Head {
            side,
            x,
            dy,
            tables,
            norm,
            place,
        })
    })
}

pub fn statistics(case: &Case, inputs: &Inputs) -> Vec<f64> {
    let rstd = |head: Head| Some(round(DType::F32, head.norm?.statistics(head.x?).1.value));
    heads(case, inputs).filter_map(rstd).collect()
}

pub fn expect(case: &Case, inputs: &Inputs) -> Expected {
    let (mut expected, interleaved) = (Expected::default(), Rotation::of(case).interleaved);
    let mut dweights = [(); 2].map(|()| vec![Sum::default(); inputs.columns]);
    for head in heads(case, inputs) {
        let side = &SIDES[head.side];
        let exact = |values: &[f64]| {
            values
                .iter()
                .map(|&it| Approx::exact(it))
                .collect::<Vec<_>>()
        };
        match (head.dy, head.x.zip(head.norm)) {
            (None, None) => expected.add(
                side.y,
                turned(exact(head.x.unwrap()), head.tables, interleaved, false),
            ),
            (None, Some((x, norm))) => {
                let row = norm.forward(x);
                expected.add("rstd", [row.rstd]);
                expected.add(side.y, turned(row.y, head.tables, interleaved, false));
            }
            (Some(dy), None) => {
                expected.add(side.dx, turned(exact(dy), head.tables, interleaved, true))
            }
            (Some(dy), Some((x, norm))) => {
                let dweighted = turned(exact(dy), head.tables, interleaved, true);
                let row =
                    norm.backward(x, &dweighted, 0.0, inputs.values["rstd"][head.place], None);
                (dweights[head.side].iter_mut().zip(row.dweight_terms))
                    .for_each(|(sum, term)| *sum += term);
                expected.add(side.dx, row.dx);
            }
        }
    }
    (0..2)
        .for_each(|side| expected.add(SIDES[side].dweight, dweights[side].iter().map(Sum::total)));
    expected
}

/// Multiplies each pair by its matrix, or by the transpose of that.
fn turned(
    mut values: Vec<Approx>,
    [cos, sin]: [&[f64]; 2],
    interleaved: bool,
    transposed: bool,
) -> Vec<Approx> {
    let half = cos.len() / 2;
    for pair in 0..half {
        let (i, j) = if interleaved {
            (2 * pair, 2 * pair + 1)
        } else {
            (pair, pair + half)
        };
        let (upper, lower) = if transposed {
            (sin[j], -sin[i])
        } else {
            (-sin[i], sin[j])
        };
        let (a, b) = (values[i], values[j]);
        (values[i], values[j]) = (a * cos[i] + b * upper, b * cos[j] + a * lower);
    }
    values
}
