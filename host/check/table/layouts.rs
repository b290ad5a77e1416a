//! Alignments, strides and shared memory.

use super::Table;
use crate::{
    DType::*,
    Norm,
    check::{Case, FLOATS, Kind, Layout, Role::*},
};

/// Two tokens of three heads.
const ROWS: usize = 6;
const HEADS: usize = 3;

/// A name, and the strides for rows of a given length.
type Strides = (&'static str, fn(i64) -> Layout);

const OF_ANY_OPERAND: &[Strides] = &[
    ("padded", |n| Layout::rows(n + 16)),
    ("odd-stride", |n| Layout::rows(n + 3)),
    ("reversed", |n| Layout::rows(-n)),
    ("slabs", |n| Layout::default().slabs(HEADS, 9 * n)),
    ("slabs-reversed", |n| {
        Layout::rows(n + 1).slabs(HEADS, -4 * n - 5)
    }),
    ("slabs-inside-rows", |n| Layout::rows(2 * n).slabs(HEADS, n)),
];

const OF_INPUTS: &[Strides] = &[
    ("one-row", |_| Layout::rows(0)),
    ("one-slab", |_| Layout::default().slabs(HEADS, 0)),
];

const OF_GATHER: &[Strides] = &[
    ("every-third-column", |n| Layout::rows(3 * n).columns(3)),
    ("columns-reversed", |n| Layout::rows(n).columns(-1)),
    ("column-major", |_| Layout::rows(1).columns(ROWS as i64)),
    ("one-column", |_| Layout::rows(1).columns(0)),
];

pub fn add(table: &mut Table) {
    for kind in Kind::ALL {
        alignments(table, kind);
        strides(table, kind);
        shared_memory(table, kind);
    }
    fp8(table);
    for norm in [Norm::Rms, Norm::Layer] {
        for (name, layout) in OF_GATHER {
            table.add_aligned_and_ragged(&format!("layout/{name}"), |dtype, columns| {
                let case = Case::full(Kind::Forward(norm), dtype, ROWS, columns);
                case.laid_out(X, layout(columns as i64))
            });
        }
    }
    table.add_across(
        "layout/indexed-columns",
        &FLOATS,
        &[75, 40_000],
        |dtype, columns| {
            Case::usual(Kind::Forward(Norm::Rms), dtype, ROWS, columns)
                .indexed(I32, 4)
                .laid_out(X, Layout::rows(1).columns(4))
        },
    );
}

/// One operand off its alignment must keep the whole call from the aligned entries.
fn alignments(table: &mut Table, kind: Kind) {
    let full = |dtype, columns| Case::full(kind, dtype, ROWS, columns);
    for role in full(F32, 1).roles() {
        table.add_across(
            &format!("layout/shifted-{role:?}"),
            &FLOATS,
            &[144],
            |dtype, columns| full(dtype, columns).shifted(role, 1),
        );
    }
    let (input, output) = kind.input_and_output();
    for shift in 1..8 {
        table.add_across(
            &format!("layout/shifted-by-{shift}"),
            &FLOATS,
            &[144],
            |dtype, columns| {
                let case = Case::usual(kind, dtype, ROWS, columns).shifted(input, shift);
                case.shifted(output, if shift % 2 == 0 { shift } else { 8 - shift })
            },
        );
    }
}

fn strides(table: &mut Table, kind: Kind) {
    let full = |dtype, columns| Case::full(kind, dtype, ROWS, columns);
    for (name, layout) in OF_ANY_OPERAND {
        table.add_aligned_and_ragged(&format!("layout/{name}"), |dtype, columns| {
            let case = full(dtype, columns);
            let roles = case.matrices().into_iter();
            roles.fold(case, |case, role| {
                case.laid_out(role, layout(columns as i64))
            })
        });
    }
    for role in full(F32, 1).matrices() {
        let own = [OF_ANY_OPERAND[1], OF_ANY_OPERAND[3]];
        let repeating = if full(F32, 1).is_output(role) {
            &[]
        } else {
            OF_INPUTS
        };
        for (name, layout) in own.iter().chain(repeating) {
            table.add_across(
                &format!("layout/{name}-{role:?}"),
                &FLOATS,
                &[144],
                |dtype, columns| full(dtype, columns).laid_out(role, layout(columns as i64)),
            );
        }
    }
}

fn shared_memory(table: &mut Table, kind: Kind) {
    for &(output, input) in kind.may_be_in_place() {
        let group = format!("layout/{output:?}-over-{input:?}");
        table.add_across(
            &group,
            &FLOATS,
            &[272, 75, 1031, 50_257],
            |dtype, columns| {
                let case = Case::full(kind, dtype, ROWS, columns).with_every_loss_term();
                case.in_place(output, input)
            },
        );
    }
    let (input, output) = kind.input_and_output();
    let usual = |dtype, columns| Case::usual(kind, dtype, ROWS, columns);
    table.add_aligned_and_ragged("layout/usual-in-place", |dtype, columns| {
        usual(dtype, columns).in_place(output, input)
    });
    table.add_aligned_and_ragged("layout/interleaved", |dtype, columns| {
        let slice = HEADS * columns;
        usual(dtype, columns)
            .laid_out(input, Layout::default().slabs(HEADS, 3 * slice as i64))
            .beside(output, input, slice)
    });
    if let Kind::Forward(_) = kind {
        table.add_aligned_and_ragged("layout/both-in-place", |dtype, columns| {
            usual(dtype, columns).in_place(Y, X).in_place(Sum, Residual)
        });
    }
}

fn fp8(table: &mut Table) {
    let quantized = |dtype, rows, columns| {
        let case = Case::usual(Kind::Forward(Norm::Rms), dtype, rows, columns);
        case.quantized(E4M3).with(&[Transposed])
    };
    for role in [X, Y, Transposed] {
        for shift in [1, 2, 4, 8] {
            let group = format!("layout/fp8-{role:?}-shifted-by-{shift}");
            table.add_across(&group, &FLOATS, &[48], |dtype, columns| {
                quantized(dtype, 16, columns).shifted(role, shift)
            });
        }
        for stride in [64, 56, 51, -48] {
            let group = format!("layout/fp8-{role:?}-stride-{stride}");
            table.add_across(&group, &FLOATS, &[48], |dtype, columns| {
                quantized(dtype, 16, columns).laid_out(role, Layout::rows(stride))
            });
        }
    }
    table.add_aligned_and_ragged("layout/fp8-slabs", |dtype, columns| {
        let heads = Layout::default().slabs(HEADS, 9 * columns as i64);
        quantized(dtype, ROWS, columns)
            .laid_out(X, heads)
            .laid_out(Y, heads)
    });
}
