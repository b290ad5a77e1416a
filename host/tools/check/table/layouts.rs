//! Alignments, strides and shared memory.

use crate::{
    DType::*,
    spec::{Case, FLOATS, Kind, Strides, Table},
};

/// Two tokens of three heads.
const ROWS: usize = 6;
const HEADS: usize = 3;

/// A name, and the strides for rows of a given length.
type Layout = (&'static str, fn(i64) -> Strides);

const OF_ANY_OPERAND: &[Layout] = &[
    ("padded", |n| Strides::rows(n + 16)),
    ("odd-stride", |n| Strides::rows(n + 3)),
    ("reversed", |n| Strides::rows(-n)),
    ("slabs", |n| Strides::default().slabs(HEADS, 9 * n)),
    ("slabs-reversed", |n| {
        Strides::rows(n + 1).slabs(HEADS, -4 * n - 5)
    }),
    ("slabs-inside-rows", |n| {
        Strides::rows(2 * n).slabs(HEADS, n)
    }),
];

const OF_INPUTS: &[Layout] = &[
    ("one-row", |_| Strides::rows(0)),
    ("one-slab", |_| Strides::default().slabs(HEADS, 0)),
];

const OF_GATHER: &[Layout] = &[
    ("every-third-column", |n| Strides::rows(3 * n).columns(3)),
    ("columns-reversed", |n| Strides::rows(n).columns(-1)),
    ("column-major", |_| Strides::rows(1).columns(ROWS as i64)),
    ("one-column", |_| Strides::rows(1).columns(0)),
];

pub fn add(table: &mut Table, kind: Kind) {
    alignments(table, kind);
    strides(table, kind);
    shared_memory(table, kind);
    let (input, _) = kind.input_and_output();
    if Case::new(kind, F32, 1, 1)
        .declaration(input)
        .1
        .may_skip_columns
    {
        for (name, layout) in OF_GATHER {
            table.add_aligned_and_ragged(&format!("layout/{name}"), |dtype, columns| {
                Case::full(kind, dtype, ROWS, columns).laid_out(input, layout(columns as i64))
            });
        }
    }
}

/// One operand off its alignment must keep the whole call from the aligned entries.
fn alignments(table: &mut Table, kind: Kind) {
    let full = |dtype, columns| Case::full(kind, dtype, ROWS, columns);
    for role in full(F32, 1).roles() {
        table.add_across(
            &format!("layout/shifted-{role}"),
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
                &format!("layout/{name}-{role}"),
                &FLOATS,
                &[144],
                |dtype, columns| full(dtype, columns).laid_out(role, layout(columns as i64)),
            );
        }
    }
}

fn shared_memory(table: &mut Table, kind: Kind) {
    for (output, input) in kind.may_be_in_place() {
        let group = format!("layout/{output}-over-{input}");
        table.add_across(
            &group,
            &FLOATS,
            &[272, 75, 1031, 50_257],
            |dtype, columns| {
                let case = kind.with_every_term(Case::full(kind, dtype, ROWS, columns));
                case.in_place(output, input)
            },
        );
    }
    let (input, output) = kind.input_and_output();
    if !kind.may_be_in_place().contains(&(output, input)) {
        return;
    }
    let usual = |dtype, columns| Case::usual(kind, dtype, ROWS, columns);
    table.add_aligned_and_ragged("layout/usual-in-place", |dtype, columns| {
        usual(dtype, columns).in_place(output, input)
    });
    table.add_aligned_and_ragged("layout/interleaved", |dtype, columns| {
        let slice = HEADS * columns;
        usual(dtype, columns)
            .laid_out(input, Strides::default().slabs(HEADS, 3 * slice as i64))
            .beside(output, input, slice)
    });
}
