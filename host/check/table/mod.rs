//! The table of cases, which is the same for the simulator and a GPU.

mod common;
mod hard_fp8;
mod hard_losses;
mod hard_norms;
mod layouts;
mod options;
mod shapes;

use super::{Case, FLOATS, Kind, PlanChoice, inputs::seed_from};
use crate::{Architecture, DType, Device, Result, Schedule};

/// How much of the table to run. Each size includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Size {
    /// Just enough to reach every kernel, for compute-sanitizer
    Small,
    /// Every kind of case, at sizes that suit the simulator
    Medium,
    /// Every combination, and shapes that fill a GPU
    Large,
}

/// A case with more elements is `Large`.
const MOST_MEDIUM_ELEMENTS: usize = 140_000;

/// Wider rows have only their default plans, and are `Large` in a hard case.
const MOST_REPLANNED_COLUMNS: usize = 4200;

/// How often a hard case's pattern is repeated along a row: for part of a warp up to a loop, with
/// aligned and ragged rows.
const REPEATS: [usize; 8] = [1, 8, 67, 520, 2051, 8192, 25_129, 70_000];

/// The cases of at most `size`.
pub fn table(device: &Device, size: Size) -> Result<Vec<Case>> {
    let mut table = Table {
        device,
        size,
        cases: Vec::new(),
    };
    common::add(&mut table);
    hard_norms::add(&mut table);
    hard_fp8::add(&mut table);
    hard_losses::add(&mut table);
    options::add(&mut table);
    layouts::add(&mut table);
    shapes::add(&mut table)?;
    Ok(table.cases)
}

struct Table<'a> {
    device: &'a Device,
    size: Size,
    cases: Vec<Case>,
}

impl Table<'_> {
    /// Names a case, and seeds it by that name.
    fn add(&mut self, size: Size, group: &str, mut case: Case) {
        let is_large = case.rows * case.columns > MOST_MEDIUM_ELEMENTS;
        if self.size < if is_large { Size::Large } else { size } {
            return;
        }
        let route = format!("{:?}/{}", case.options.schedule, case.plan).to_lowercase();
        let (kind, dtype, rows, columns) = (case.kind, case.dtype, case.rows, case.columns);
        case.name = format!(
            "{}/{kind}/{dtype}/{rows}x{columns}/{route}",
            group.to_lowercase()
        );
        case.seed = seed_from(&case.name);
        self.cases.push(case);
    }

    /// The case with each schedule, and with each way of holding a row.
    fn routes(&self, case: &Case) -> Vec<Case> {
        use {PlanChoice::*, Schedule::*};
        let routes: &[_] = match case.kind {
            Kind::Forward(_) if case.needs_gather() => {
                &[(Auto, Default), (Gather, Looping), (Gather, Cluster(2))]
            }
            Kind::Forward(_) => &[
                (Tiled, Default),
                (Gather, Default),
                (Persistent, Default),
                (Tiled, Looping),
                (Tiled, Cluster(2)),
            ],
            Kind::Backward(_) => &[
                (Auto, Default),
                (Auto, KeptSums(2)),
                (Auto, Steps(2)),
                (Auto, Looping),
                (Auto, Cluster(2)),
            ],
            _ => &[(Auto, Default), (Auto, Looping), (Auto, Cluster(2))],
        };
        self.take_routes(case, routes)
    }

    /// The case on each of `routes` that the device has.
    fn take_routes(&self, case: &Case, routes: &[(Schedule, PlanChoice)]) -> Vec<Case> {
        use PlanChoice::*;
        let has_clusters = self.device.info().architecture != Architecture::Sm80;
        let exists = |plan| match plan {
            Default => true,
            Cluster(_) if !has_clusters => false,
            _ => case.columns <= MOST_REPLANNED_COLUMNS,
        };
        let routes = routes.iter().filter(|(_, plan)| exists(*plan));
        let take = |&(schedule, plan)| case.clone().scheduled(schedule).set(|it| it.plan = plan);
        routes.map(take).collect()
    }

    /// The case with each schedule's default plan.
    fn schedules(&self, case: &Case) -> Vec<Case> {
        let mut routes = self.routes(case);
        routes.retain(|case| case.plan == PlanChoice::Default);
        routes
    }

    /// Adds every route of each of `dtypes` at each of `widths`. `Medium` has one type for each
    /// route and width, and the types take turns.
    fn add_across(
        &mut self,
        group: &str,
        dtypes: &[DType],
        widths: &[usize],
        make: impl Fn(DType, usize) -> Case,
    ) {
        let first_turn = seed_from(group) as u8 as usize;
        for (width, &columns) in widths.iter().enumerate() {
            for (place, &dtype) in dtypes.iter().enumerate() {
                for (route, case) in self.routes(&make(dtype, columns)).into_iter().enumerate() {
                    let has_turn = (first_turn + width + route) % dtypes.len() == place;
                    let is_medium = has_turn && columns <= MOST_REPLANNED_COLUMNS;
                    self.add(
                        if is_medium { Size::Medium } else { Size::Large },
                        group,
                        case,
                    );
                }
            }
        }
    }

    /// Adds a hard case whose pattern has `period` columns, across types, widths and routes.
    fn add_hard(&mut self, name: &str, period: usize, make: impl Fn(DType, usize) -> Case) {
        self.add_hard_for(name, &FLOATS, period, make);
    }

    fn add_hard_for(
        &mut self,
        name: &str,
        dtypes: &[DType],
        period: usize,
        make: impl Fn(DType, usize) -> Case,
    ) {
        let widths = REPEATS.map(|repeats| repeats * period);
        self.add_across(&format!("hard/{name}"), dtypes, &widths, make);
    }

    /// Adds a case with aligned rows and with ragged ones, across types and routes.
    fn add_aligned_and_ragged(&mut self, group: &str, make: impl Fn(DType, usize) -> Case) {
        self.add_across(group, &FLOATS, &[272, 75], make);
    }
}
