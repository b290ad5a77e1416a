//! Turns the flags into a list of cells.

use super::{
    args::{Args, DTypeName, TimingName, distinct, parse_among, parse_names},
    cell::{Cell, Kind, benchmarks},
    shape::{Shape, parse_shapes},
    stopwatch::Method,
    suite::{Definition, SIMULATOR_SHAPES, Shapes, Suite, usual_depth},
};
use crate::{DType, Schedule, spec::benchmark::Quant};
use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, builder::PossibleValue};

/// The flags that choose cells, parsed. `None` leaves a choice to the suite.
pub struct Selection<'a> {
    args: &'a Args,
    suites: Vec<Suite>,
    kernels: Option<Vec<&'static str>>,
    kinds: Option<Vec<Kind>>,
    shapes: Option<Vec<Shape>>,
    dtypes: Option<Vec<DType>>,
    quants: Option<Vec<Quant>>,
}

impl<'a> Selection<'a> {
    /// Fails on a bad list, and on flags that leave no cell.
    pub fn parse(args: &'a Args) -> Result<Self> {
        let family = |kind: Kind| {
            (
                PossibleValue::new(kind.family[0]).aliases(kind.family),
                kind.family[0],
            )
        };
        let kernels = parse_among(
            "--kernel",
            &args.kernel,
            benchmarks().into_iter().map(family),
        )?;
        let named = |kind: Kind| (PossibleValue::new(kind.name), kind);
        let kinds = parse_among("--kinds", &args.kinds, benchmarks().into_iter().map(named))?;
        let suites = match (parse_names("--suite", &args.suite)?, &kernels, &kinds) {
            (Some(suites), ..) => suites,
            (None, Some(kernels), None) => distinct(
                kernels
                    .iter()
                    .map(|kernel| home_of(kernel).unwrap_or(Suite::Training)),
            ),
            _ => vec![Suite::Training],
        };
        let shapes = (!args.shapes.is_empty()).then(|| parse_shapes(&args.shapes.join(" ")));
        let dtypes = parse_names::<DTypeName>("--dtypes", &args.dtypes)?;
        let selection = Self {
            args,
            suites,
            kernels,
            kinds,
            shapes: shapes.transpose().context("--shapes")?.map(distinct),
            dtypes: dtypes.map(|names| names.into_iter().map(DType::from).collect()),
            quants: parse_names("--quant", &args.quant)?,
        };
        ensure!(
            !selection.cells(false).is_empty(),
            "these flags leave no cell to run"
        );
        Ok(selection)
    }

    /// The cells in the order of running. `small` stands tiny shapes in for the suites' own.
    pub fn cells(&self, small: bool) -> Vec<Cell> {
        let mut cells = Vec::new();
        for &suite in &self.suites {
            let definition = suite.definition();
            for &dtype in self.dtypes.as_deref().unwrap_or(definition.dtypes) {
                for (kind, shapes) in self.kinds_of(suite) {
                    // The tensor cores take no f32.
                    if kind.is_product && dtype == DType::F32 {
                        continue;
                    }
                    let shapes = self.shapes_for(if small { SIMULATOR_SHAPES } else { shapes });
                    for quant in self.quants_of(&definition, kind) {
                        let cell = |shape: Shape, tuned| Cell {
                            suite,
                            kind,
                            quant,
                            dtype,
                            shape,
                            depth: self
                                .args
                                .depth
                                .map_or(usual_depth(shape.rows, shape.columns), |it| it as usize),
                            tuned,
                            data: definition.data,
                            recipe: definition.recipe,
                            wants_baseline: definition.wants_baseline,
                            schedule: kind.schedule.unwrap_or(self.args.schedule.into()),
                            method: self.method(definition.method),
                        };
                        for &shape in shapes.iter().filter(|it| quant.suits(it.columns)) {
                            let tunings = self.tunings(&definition).iter();
                            cells.extend(tunings.map(|&tuned| cell(shape, tuned)));
                        }
                    }
                }
            }
        }
        cells
    }

    /// The suite's own kinds, then those asked for that no chosen suite has.
    fn kinds_of(&self, suite: Suite) -> Vec<(Kind, Shapes)> {
        let groups = suite.definition().groups;
        let all = benchmarks();
        let named = |name: &&str| *all.iter().find(|kind| kind.name == *name).expect(name);
        let own = groups
            .iter()
            .flat_map(|&(kinds, shapes)| kinds.iter().map(move |name| (named(name), shapes)));
        let is_foreign = |kind: &Kind| !self.suites.iter().any(|suite| suite.has(kind));
        let is_homeless = |kind: &&Kind| {
            self.kinds.is_none() && self.kernels.is_some() && home_of(kind.family[0]).is_none()
        };
        let asked = self
            .kinds
            .iter()
            .flatten()
            .chain(all.iter().filter(is_homeless));
        let foreign = asked.copied().filter(is_foreign);
        let all = own.chain(foreign.map(|kind| (kind, groups[0].1)));
        all.filter(|&(kind, _)| self.admits(kind)).collect()
    }

    fn admits(&self, kind: Kind) -> bool {
        let schedule = Schedule::from(self.args.schedule);
        let left_out =
            (self.args.no_fwd && kind.times_forward) || (self.args.no_bwd && kind.times_backward);
        !left_out
            && self
                .kinds
                .as_ref()
                .is_none_or(|kinds| kinds.contains(&kind))
            && self
                .kernels
                .as_ref()
                .is_none_or(|kernels| kernels.contains(&kind.family[0]))
            && kind
                .schedule
                .is_none_or(|own| schedule == Schedule::Auto || schedule == own)
    }

    fn shapes_for(&self, defaults: Shapes) -> Vec<Shape> {
        let defaults = defaults
            .iter()
            .map(|&(rows, columns)| Shape { rows, columns });
        self.shapes.clone().unwrap_or_else(|| defaults.collect())
    }

    fn quants_of(&self, definition: &Definition, kind: Kind) -> Vec<Quant> {
        let quants = match &self.quants {
            Some(quants) if !kind.times_backward => quants,
            None if kind.name == "fwd" => definition.quants,
            _ => &[Quant::None],
        };
        let is_kept = |quant: &Quant| *quant == Quant::None || !self.args.no_fp8;
        let or_none = |quant| match kind.has_form(quant, definition.recipe) {
            true => quant,
            false => Quant::None,
        };
        distinct(quants.iter().copied().filter(is_kept).map(or_none))
    }

    fn tunings(&self, definition: &Definition) -> &'static [bool] {
        match (self.args.autotune, self.args.no_autotune) {
            (true, _) => &[true],
            (_, true) => &[false],
            _ => definition.tuned,
        }
    }

    /// A suite's fixed number of calls gives way to a time that the user has set.
    fn method(&self, own: Method) -> Method {
        let is_timed_by_flags = self.args.warmup_ms.or(self.args.rep_ms).is_some();
        match (self.args.timing, own) {
            (Some(TimingName::Cold), _) | (None, Method::Cold) => Method::Cold,
            (_, Method::Sustained { .. }) if !is_timed_by_flags => own,
            _ => Method::Sustained { calls: None },
        }
    }
}

/// The suite that `--kernel` runs when no other flag says: the first that has one of its kinds.
fn home_of(kernel: &str) -> Option<Suite> {
    let mut kinds = benchmarks();
    kinds.retain(|kind| kind.family[0] == kernel);
    let mut suites = Suite::value_variants().iter().copied();
    suites.find(|suite| kinds.iter().any(|kind| suite.has(kind)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::tests::cells_of;

    fn names(flags: &str) -> Vec<String> {
        cells_of(flags).iter().map(Cell::to_string).collect()
    }

    #[test]
    fn each_suite_has_its_whole_matrix() {
        let suites = [
            "training",
            "widths",
            "schedules",
            "layernorm",
            "llama",
            "decode",
            "products",
            "all",
        ];
        let counts = suites.map(|suite| cells_of(&format!("--suite {suite}")).len());
        assert_eq!(counts, [80, 15, 90, 1, 8, 18, 12, 224]);
        assert_eq!(cells_of(""), cells_of("--suite training"));
    }

    #[test]
    fn useful_bytes_follow_the_published_formulas() {
        let (m, n, e) = (100, 7, 2);
        let (forward, backward) = (2 * m * n * e + n * e, 3 * m * n * e + 2 * n * e + 4 * m);
        for (flags, bytes) in [
            ("--kinds fwd --quant none", forward + 4 * m),
            ("--kinds fwd --quant fp8", m * n * e + m * n + n * e + 4 * m),
            (
                "--kinds fwd --quant fp8_t",
                m * n * e + 2 * m * n + n * e + 4 * m,
            ),
            ("--kinds bwd", backward),
            ("--kinds add_fwd", 4 * m * n * e + n * e),
            ("--kinds ln_fwd", forward + n * e + 8 * m),
            ("--kinds ln_bwd", backward + n * e + 4 * m),
            ("--suite widths", 2 * m * n * e + 4 * n),
            ("--suite schedules", forward),
            ("--suite layernorm", 2 * m * n * e),
            ("--suite llama --kinds fwd_bwd", forward + 4 * m + backward),
            ("--suite llama --kinds ce", 2 * m * n * e),
            ("--suite decode --kinds fwd", forward),
        ] {
            let cell = cells_of(&format!("{flags} --shapes {m}x{n} --dtypes bf16"))[0];
            assert_eq!(cell.traffic().total(), bytes, "{flags}");
        }
        let cell = cells_of("--no-fwd --shapes 100x7")[0];
        assert_eq!(cell.traffic().written, m * n * e + n * e);
    }

    #[test]
    fn flags_narrow_or_replace_what_a_suite_has() {
        let one = "--shapes 2 X 3, 2x3, --dtypes Float16,f16";
        assert_eq!(
            names(&format!("{one} --no-fp8")),
            ["fwd f16 none 2x3", "bwd f16 none 2x3"]
        );
        assert_eq!(
            names(&format!("{one} --quant FP8-T --no-bwd")),
            ["fwd f16 fp8_t 2x3"]
        );
        assert_eq!(
            names(&format!("{one} --kernel cross-entropy")),
            ["ce f16 none 2x3"]
        );
        assert_eq!(
            names(&format!("{one} --kinds ln_bwd,bwd")),
            ["bwd f16 none 2x3", "ln_bwd f16 none 2x3"]
        );
        assert_eq!(
            names(&format!("{one} --suite all --kinds add_fwd")),
            ["add_fwd f16 none 2x3"]
        );
        assert_eq!(
            names(&format!(
                "{one} --suite schedules --schedule gather --no-autotune"
            )),
            ["fwd_gather f16 none 2x3"]
        );
    }

    #[test]
    fn the_last_autotuning_flag_wins() {
        let tuned = |flags| distinct(cells_of(flags).iter().map(|cell| cell.tuned));
        assert_eq!(tuned("--suite schedules"), [false, true]);
        assert_eq!(tuned("--no-autotune --autotune"), [true]);
        assert_eq!(tuned("--suite schedules --autotune --no-autotune"), [false]);
    }

    #[test]
    fn layernorm_makes_10000_calls_unless_told_otherwise() {
        let method = |flags| cells_of(flags)[0].method;
        let sustained = |calls| Method::Sustained { calls };
        assert_eq!(method("--suite layernorm"), sustained(Some(10_000)));
        assert_eq!(method("--suite layernorm --rep-ms 5"), sustained(None));
        assert_eq!(method("--suite layernorm --timing cold"), Method::Cold);
        assert_eq!(method("--timing sustained"), sustained(None));
    }
}
