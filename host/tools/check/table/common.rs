//! The calls that models make, on dense operands, by plans that are spelt out.

use crate::{
    DType::*,
    Schedule::*,
    spec::{ALIGNED, Case, Kind, PlanChoice::*, RAGGED, Routes, Size, Table},
};

pub fn add(table: &mut Table, kind: Kind) {
    table.add_common("bare", |dtype, columns| Case::new(kind, dtype, 5, columns));
    table.add_common("usual", |dtype, columns| {
        Case::usual(kind, dtype, 5, columns)
    });
    many_turns(table, kind);
    narrow_rows(table, kind);
    // Too few threads for the fringe of a ragged row.
    let case = Case::usual(kind, Bf16, 21, 29).set(|it| it.plan = Steps(4));
    table.add(Size::Small, "common/narrow-teams", case);
}

/// Every remainder of a width, where a warp has several rows and a block every alignment.
fn narrow_rows(table: &mut Table, kind: Kind) {
    let margin = table.margin_leaving(2);
    let plan = match kind.routes() {
        Routes::Summing => KeptSums(2),
        _ => Steps(2),
    };
    for (columns, dtype) in (65..=73).zip([Bf16, F16].into_iter().cycle()) {
        let case = Case::usual(kind, dtype, 83, columns).set(|it| it.plan = plan);
        table.add(Size::Small, "common/narrow-rows", case.clone());
        let case = case.set(|it| it.options.sm_margin = margin);
        table.add(Size::Small, "common/narrow-rows-in-turns", case);
    }
}

/// On two multiprocessors, a few rows make each team reuse its shared memory on any device.
fn many_turns(table: &mut Table, kind: Kind) {
    let margin = table.margin_leaving(2);
    for columns in [ALIGNED, RAGGED] {
        let case = Case::usual(kind, Bf16, 37, columns).set(|it| it.options.sm_margin = margin);
        let mut routes = kind.routes().spelt_out();
        if kind.routes() == Routes::Scheduled {
            routes.push((Persistent, Cluster(2)));
        }
        for case in table.take_routes(&case, &routes) {
            table.add(Size::Small, "common/many-turns", case);
        }
    }
}
