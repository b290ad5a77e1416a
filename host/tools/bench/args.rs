//! The flags of `rowfuse bench`.

use super::cell::benchmarks;
use crate::{
    DType, Schedule,
    tools::{device_choice::DeviceChoice, results},
};
use anyhow::{Result, ensure};
use clap::{ValueEnum, builder::PossibleValue};
use rowfuse_runtime::timing::Effort;
use std::{path::PathBuf, time::Duration};

const FOREIGN_KINDS: &str =
    ". A kind that no chosen suite has runs on those suites' shapes and data";
const DEFAULT_WARMUP: Duration = Duration::from_millis(100);
const DEFAULT_MEASURE: Duration = Duration::from_millis(300);
const LONGEST_MILLISECONDS: f64 = 3_600_000.0;

/// Lists stay text here, because a shell splits `8192 x 4096, 29x17389` into several arguments.
#[derive(clap::Args)]
pub struct Args {
    /// training (the default), widths, schedules, layernorm, llama, decode, products, or all
    #[arg(long, alias = "suites", value_name = "NAMES", num_args = 1.., help_heading = "Cells")]
    pub(super) suite: Vec<String>,
    #[arg(help = listing(benchmarks().iter().map(|kind| kind.family[0]), ""))]
    #[arg(long, alias = "kernels", value_name = "NAMES", num_args = 1.., help_heading = "Cells")]
    pub(super) kernel: Vec<String>,
    #[arg(help = listing(benchmarks().iter().map(|kind| kind.name), FOREIGN_KINDS))]
    #[arg(long, alias = "kind", value_name = "NAMES", num_args = 1.., help_heading = "Cells")]
    pub(super) kinds: Vec<String>,
    /// Shapes in place of the suite's, such as 8192x4096,2048x16384
    #[arg(long, alias = "shape", value_name = "MxN", num_args = 1.., help_heading = "Cells")]
    pub(super) shapes: Vec<String>,
    /// The K of a product, whose weight is N x K [default: the suite's, or else N]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..=1 << 24), help_heading = "Cells")]
    pub(super) depth: Option<u32>,
    /// Types in place of the suite's: bf16, fp16, fp32
    #[arg(long, alias = "dtype", value_name = "NAMES", num_args = 1.., help_heading = "Cells")]
    pub(super) dtypes: Vec<String>,
    /// Outputs of the forward in place of the suite's: none, fp8, fp8_t, fp8_row, fp8_block
    #[arg(long, value_name = "NAMES", num_args = 1.., help_heading = "Cells")]
    pub(super) quant: Vec<String>,
    /// Leave out the FP8 outputs
    #[arg(long, help_heading = "Cells")]
    pub(super) no_fp8: bool,
    /// Leave out the kinds that time a forward
    #[arg(long, help_heading = "Cells")]
    pub(super) no_fwd: bool,
    /// Leave out the kinds that time a backward
    #[arg(long, help_heading = "Cells")]
    pub(super) no_bwd: bool,

    /// Where to run: auto, sim, cuda, or cuda:N for one GPU of several
    #[arg(long, default_value_t, help_heading = "Method")]
    pub(super) device: DeviceChoice,
    /// The schedule of a norm's forward
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        default_value = "auto",
        help_heading = "Method"
    )]
    pub(super) schedule: ScheduleName,
    /// Use the autotuner's plan in every cell
    #[arg(long, overrides_with = "no_autotune", help_heading = "Method")]
    pub(super) autotune: bool,
    /// Use the default plan in every cell
    #[arg(long, help_heading = "Method")]
    pub(super) no_autotune: bool,
    /// How to time [default: cold, but sustained in the layernorm suite]
    #[arg(long, value_enum, ignore_case = true, help_heading = "Method")]
    pub(super) timing: Option<TimingName>,
    /// How long to run a cell before timing it [default: 100]
    #[arg(long, value_name = "MS", value_parser = parse_milliseconds, allow_negative_numbers = true, help_heading = "Method")]
    pub(super) warmup_ms: Option<Duration>,
    /// How long to time a cell [default: 300]
    #[arg(long, value_name = "MS", value_parser = parse_milliseconds, allow_negative_numbers = true, help_heading = "Method")]
    pub(super) rep_ms: Option<Duration>,
    /// Stop at the first cell that fails
    #[arg(long, help_heading = "Method")]
    pub(super) fail_fast: bool,

    /// A label for this run in the result file
    #[arg(long, default_value = "rowfuse", help_heading = "Output")]
    pub(super) tag: String,
    /// Write a result file: TSV, or by its name .csv or .json
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub(super) out: Option<PathBuf>,
    /// Print JSON in place of the table
    #[arg(long, help_heading = "Output")]
    pub(super) json: bool,
    /// Print each ceiling's variants on stderr; when autotuning, time and print every plan
    #[arg(short, long, help_heading = "Output")]
    pub(super) verbose: bool,
    /// Print the cells that the flags select, and run nothing
    #[arg(long, conflicts_with_all = ["out", "json", "compare", "fail_below", "strict"], help_heading = "Output")]
    pub(super) list: bool,
    /// Run nothing, and compare two result files as `rowfuse compare` does
    #[arg(long, num_args = 2, value_names = ["A", "B"], action = clap::ArgAction::Set, conflicts_with_all = ["out", "json"], help_heading = "Output")]
    pub(super) compare: Vec<PathBuf>,
    /// With --compare, exit with status 1 if B is slower than this speedup allows
    #[arg(long, value_name = "RATIO", value_parser = results::parse_ratio, requires = "compare", conflicts_with_all = ["out", "json"], help_heading = "Output")]
    pub(super) fail_below: Option<f64>,
    /// With --compare, exit with status 1 if either file lacks a cell of the other
    #[arg(long, requires = "compare", conflicts_with_all = ["out", "json"], help_heading = "Output")]
    pub(super) strict: bool,
}

impl Args {
    pub(super) fn effort(&self) -> Effort {
        Effort {
            warmup: self.warmup_ms.unwrap_or(DEFAULT_WARMUP),
            measure: self.rep_ms.unwrap_or(DEFAULT_MEASURE),
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum TimingName {
    /// Graph replays on inputs that are not in L2: the median and the spread
    Cold,
    /// The mean of back-to-back launches
    Sustained,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ScheduleName {
    Auto,
    Tiled,
    Gather,
    Persistent,
}

impl From<ScheduleName> for Schedule {
    fn from(name: ScheduleName) -> Self {
        match name {
            ScheduleName::Auto => Self::Auto,
            ScheduleName::Tiled => Self::Tiled,
            ScheduleName::Gather => Self::Gather,
            ScheduleName::Persistent => Self::Persistent,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DTypeName {
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["f16", "float16", "half"])]
    Fp16,
    #[value(aliases = ["f32", "float32", "float"])]
    Fp32,
}

impl From<DTypeName> for DType {
    fn from(name: DTypeName) -> Self {
        match name {
            DTypeName::Bf16 => Self::Bf16,
            DTypeName::Fp16 => Self::F16,
            DTypeName::Fp32 => Self::F32,
        }
    }
}

/// The values that a flag names, each once, or `None` if the flag is absent. Case does not matter,
/// nor does `-` for `_`.
pub fn parse_names<T: ValueEnum + PartialEq>(
    flag: &str,
    arguments: &[String],
) -> Result<Option<Vec<T>>> {
    let spelt = |value: &T| Some((value.to_possible_value()?, value.clone()));
    parse_among(
        flag,
        arguments,
        T::value_variants().iter().filter_map(spelt),
    )
}

/// As [`parse_names`], for values that are known only at run time.
pub fn parse_among<T: Clone + PartialEq>(
    flag: &str,
    arguments: &[String],
    known: impl IntoIterator<Item = (PossibleValue, T)>,
) -> Result<Option<Vec<T>>> {
    if arguments.is_empty() {
        return Ok(None);
    }
    let known = distinct(known);
    let names: Vec<_> = known.iter().map(|(name, _)| name.get_name()).collect();
    let choices = format!("choose from {}, or all", names.join(", "));
    let text = arguments.join(" ").replace([',', ';'], " ");
    let mut values = Vec::new();
    for word in text.split_whitespace() {
        let is_meant = |name: &PossibleValue| {
            word.eq_ignore_ascii_case("all") || name.matches(&word.replace('-', "_"), true)
        };
        let mut meant = known.iter().filter(|(name, _)| is_meant(name)).peekable();
        ensure!(
            meant.peek().is_some(),
            "{flag}: {word:?} is unknown; {choices}"
        );
        values.extend(meant.map(|(_, value)| value.clone()));
    }
    ensure!(!values.is_empty(), "{flag} is empty; {choices}");
    Ok(Some(distinct(values)))
}

/// The help of a flag whose values the operations give.
fn listing(names: impl Iterator<Item = &'static str>, more: &str) -> String {
    format!("{}, or all{more}", distinct(names).join(", "))
}

/// Keeps the first of equal values.
pub fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for value in values {
        if !kept.contains(&value) {
            kept.push(value);
        }
    }
    kept
}

fn parse_milliseconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().trim_end_matches("ms").trim_end().parse::<f64>();
    match number {
        Ok(ms) if (0.0..=LONGEST_MILLISECONDS).contains(&ms) => {
            Ok(Duration::from_secs_f64(ms / 1e3))
        }
        _ => Err(format!(
            "expected milliseconds from 0 to {LONGEST_MILLISECONDS}"
        )),
    }
}
