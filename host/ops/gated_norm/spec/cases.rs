//! Both orders of the gate, and groups.

use super::Gating;
use crate::{
    DType::*,
    Rounding,
    spec::{Case, FLOATS, Kind, Size, Strides, Table, Values},
};

pub fn add(table: &mut Table, kind: Kind) {
    for (order, is_first) in [("last", false), ("first", true)] {
        let grouped = |groups| Gating {
            is_first,
            groups,
            ..Gating::default()
        };
        table.add_option(kind, &format!("gate-{order}-llama"), |case| {
            Gating {
                offset: 1.0,
                rounding: Rounding::Llama,
                ..grouped(1)
            }
            .apply(case)
        });
        // Groups that are aligned, that are not in rows that are, and of one column.
        table.add_across(
            &format!("option/gate-{order}-groups"),
            &FLOATS,
            &[408, 24, 75, 3],
            |dtype, columns| {
                let case = grouped(3).apply(Case::usual(kind, dtype, 21, columns));
                case.laid_out("gate", Strides::rows(columns as i64 + 8))
            },
        );
        if !Case::new(kind, F32, 1, 1).has("dy") {
            table.add_hard(&format!("groups-gate-{order}"), 4, |dtype, columns| {
                let level =
                    Values::new(move |_, at| if at < columns / 2 { 1000.0 } else { 7000.0 });
                (grouped(2).apply(Case::new(kind, dtype, 3, columns)))
                    .holding("x", level)
                    .holding("gate", 1.0)
                    .giving("y", if is_first { 1.0 } else { 0.731_058_6 })
            });
        }
    }
    // More groups than there are blocks, or multiprocessors to spare, and enough rows to keep the sums.
    for (rows, groups, width) in [
        (0, 2, 8),
        (1, 4, 16),
        (9, 150, 8),
        (301, 8, 1024),
        (2100, 600, 8),
    ] {
        for margin in [0, table.margin_leaving(2)] {
            let case = Gating {
                groups,
                ..Gating::default()
            }
            .apply(Case::usual(kind, Bf16, rows, groups * width));
            table.add(
                Size::Medium,
                &format!("shape/groups-margin-{margin}"),
                case.set(|it| it.options.sm_margin = margin),
            );
        }
    }
}
