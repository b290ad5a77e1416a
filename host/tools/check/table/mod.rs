//! The table of cases, which is the same for the simulator and a GPU. The groups here suit any
//! operation, and each operation adds its own.

mod common;
mod hard;
mod layouts;
mod options;
mod shapes;

use crate::{
    Device, Result,
    catalog::{kinds, kinds_on},
    spec::{Case, Size, Table},
};

/// The cases of at most `size`.
pub fn table(device: &Device, size: Size) -> Result<Vec<Case>> {
    let mut table = Table {
        device,
        size,
        cases: Vec::new(),
    };
    for (place, kind) in kinds().into_iter().enumerate() {
        common::add(&mut table, kind);
        hard::add(&mut table, kind);
        options::add(&mut table, kind);
        layouts::add(&mut table, kind);
        shapes::add(&mut table, kind, place)?;
        kind.cases(&mut table);
    }
    for kind in kinds_on(device)
        .into_iter()
        .filter(|kind| !kind.is_by_rows())
    {
        kind.cases(&mut table);
    }
    Ok(table.cases)
}
