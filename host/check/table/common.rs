//! The calls that models make, on dense operands. These have the specialised entries.

use super::{Size, Table};
use crate::{
    DType::{self, *},
    check::{Case, FLOATS, Kind, Role::*},
};

pub fn add(table: &mut Table) {
    for kind in Kind::ALL {
        for dtype in FLOATS {
            for (rows, columns) in [(16, 288), (11, 203)] {
                for (name, case) in variants(kind, dtype, rows, columns) {
                    for case in table.routes(&case) {
                        table.add(Size::Small, &format!("common/{name}"), case);
                    }
                }
            }
        }
    }
}

fn variants(kind: Kind, dtype: DType, rows: usize, columns: usize) -> Vec<(&'static str, Case)> {
    let usual = || Case::usual(kind, dtype, rows, columns);
    let full = Case::full(kind, dtype, rows, columns);
    let mut variants = vec![
        ("bare", Case::new(kind, dtype, rows, columns)),
        ("usual", usual()),
    ];
    match kind {
        Kind::Forward(_) => variants.extend([
            ("f32-weight", usual().typed(Weight, F32)),
            ("residual", usual().with(&[Residual, Sum])),
            ("fp8", usual().quantized(E4M3).with(&[Transposed])),
            ("full", full.quantized_by_row(E5M2)),
        ]),
        Kind::Backward(_) => variants.push(("full", full)),
        Kind::CrossEntropy | Kind::CrossEntropyBackward => {
            variants.push(("full", full.with_every_loss_term()));
        }
    }
    variants
}
