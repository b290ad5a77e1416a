//! Collects cases, across types, widths and plans.

use super::{Case, FLOATS, Kind, PlanChoice, PlanChoice::*, Routes, seed_from};
use rowfuse_ops::{
    Plan,
    Schedule::{self, *},
};
use rowfuse_runtime::{Architecture, DType, Device};

/// Just under a power of two of spans, so that a thread gets exactly the steps that a plan asks for.
pub const ALIGNED: usize = 496;
pub const RAGGED: usize = 491;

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

pub struct Table<'a> {
    pub device: &'a Device,
    pub size: Size,
    pub cases: Vec<Case>,
}

impl Table<'_> {
    /// Names a case, and seeds it by that name.
    pub fn add(&mut self, size: Size, group: &str, mut case: Case) {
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
    pub fn routes(&self, case: &Case) -> Vec<Case> {
        let routes: &[_] = match case.kind.routes() {
            Routes::Scheduled if case.needs_gather() => {
                &[(Auto, Default), (Gather, Looping), (Gather, Cluster(2))]
            }
            Routes::Scheduled => &[
                (Tiled, Default),
                (Gather, Default),
                (Persistent, Default),
                (Tiled, Looping),
                (Tiled, Cluster(2)),
            ],
            Routes::Summing => &[
                (Auto, Default),
                (Auto, KeptSums(2)),
                (Auto, Steps(2)),
                (Auto, Looping),
                (Auto, Cluster(2)),
            ],
            Routes::Plain => &[(Auto, Default), (Auto, Looping), (Auto, Cluster(2))],
        };
        self.take_routes(case, routes)
    }

    /// The case on each of `routes` that the device has.
    pub fn take_routes(&self, case: &Case, routes: &[(Schedule, PlanChoice)]) -> Vec<Case> {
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
    pub fn schedules(&self, case: &Case) -> Vec<Case> {
        let mut routes = self.routes(case);
        routes.retain(|case| case.plan == PlanChoice::Default);
        routes
    }

    /// Adds every route of each of `dtypes` at each of `widths`. `Medium` has one type for each
    /// route and width, and the types take turns.
    pub fn add_across(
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
    pub fn add_hard(&mut self, name: &str, period: usize, make: impl Fn(DType, usize) -> Case) {
        self.add_hard_for(name, &FLOATS, period, make);
    }

    pub fn add_hard_for(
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
    pub fn add_aligned_and_ragged(&mut self, group: &str, make: impl Fn(DType, usize) -> Case) {
        self.add_across(group, &FLOATS, &[272, 75], make);
    }

    /// Adds a call that models make, by plans that are spelt out, so that it reaches all its entries.
    pub fn add_common(&mut self, name: &str, make: impl Fn(DType, usize) -> Case) {
        let group = format!("common/{name}");
        for dtype in FLOATS {
            for case in [ALIGNED, RAGGED].map(|columns| make(dtype, columns)) {
                for case in self.take_routes(&case, &case.kind.routes().spelt_out()) {
                    self.add(Size::Small, &group, case);
                }
                for case in self.schedules(&case) {
                    self.add(Size::Medium, &group, case);
                }
            }
        }
    }

    /// Adds the usual call of five rows, with one change.
    pub fn add_option(&mut self, kind: Kind, name: &str, change: impl Fn(Case) -> Case) {
        self.add_aligned_and_ragged(&format!("option/{name}"), |dtype, columns| {
            change(Case::usual(kind, dtype, 5, columns))
        });
    }

    /// The case with each plan that the tuner would try, and that plan.
    pub fn with_each_plan(&self, case: &Case) -> Vec<(Case, Plan)> {
        let plans = case.unplaced().candidates(self.device);
        let choose = |(index, plan)| (case.clone().set(|it| it.plan = Candidate(index)), plan);
        let plans = plans.expect("the case is legal").into_iter();
        plans.enumerate().map(choose).collect()
    }

    /// The margin that leaves a call so many multiprocessors, so that a few rows take several turns.
    pub fn margin_leaving(&self, multiprocessors: u32) -> u32 {
        (self.device.info().multiprocessors).saturating_sub(multiprocessors)
    }
}

impl Routes {
    /// A plan for each family of entries.
    pub fn spelt_out(self) -> Vec<(Schedule, PlanChoice)> {
        let (schedules, mut routes): (&[_], _) = match self {
            Self::Scheduled => (&[Tiled, Persistent], vec![(Gather, Steps(2))]),
            Self::Summing => (&[Auto], vec![(Auto, KeptSums(2))]),
            Self::Plain => (&[Auto], vec![]),
        };
        for &schedule in schedules {
            routes.extend([1, 2, 4].map(|steps| (schedule, Steps(steps))));
        }
        routes.extend([(schedules[0], Looping), (schedules[0], Cluster(2))]);
        routes
    }
}
