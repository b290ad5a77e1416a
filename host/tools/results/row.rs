//! What a result file holds.

use crate::{DType, Device};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The version of the files that this build writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;

pub(super) const FORMAT_KEY: &str = "rowfuse_format";

/// The header, which starts with the original tool's nine columns. These are also the names of [`Row`]'s fields in JSON.
pub(super) const COLUMNS: [&str; 21] = [
    "kind",
    "tag",
    "dtype",
    "quant",
    "M",
    "N",
    "ms",
    "GBs",
    "note",
    "suite",
    "weight_dtype",
    "timing",
    "tuned",
    "ceiling_ms",
    "ceiling_percent",
    "spread_percent",
    "GFLOPs",
    "plan",
    "extra_bytes",
    "baseline_ms",
    "baseline_extra_bytes",
];

/// One cell of the benchmark. What does not apply, or is not known, is empty or `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub kind: String,
    #[serde(default)]
    pub tag: String,
    /// As [`dtype_name`] spells it.
    pub dtype: String,
    /// `none`, `fp8` or `fp8_t`.
    pub quant: String,
    #[serde(rename = "M")]
    pub m: u64,
    #[serde(rename = "N")]
    pub n: u64,
    /// `None` for a cell that failed or was not run.
    pub ms: Option<f64>,
    /// Useful bytes over time, in 10^9 a second.
    #[serde(rename = "GBs")]
    pub gbs: Option<f64>,
    #[serde(default)]
    pub note: String,
    #[serde(default)]
    pub suite: String,
    /// As [`dtype_name`] spells it.
    #[serde(default)]
    pub weight_dtype: String,
    /// `cold`, `sustained` or `simulator`.
    #[serde(default)]
    pub timing: String,
    pub tuned: Option<bool>,
    pub ceiling_ms: Option<f64>,
    /// `100 * ceiling_ms / ms`.
    pub ceiling_percent: Option<f64>,
    /// The interquartile range of the samples, in percent of `ms`.
    pub spread_percent: Option<f64>,
    #[serde(rename = "GFLOPs")]
    pub gflops: Option<f64>,
    #[serde(default)]
    pub plan: String,
    /// Peak device memory beyond the inputs and outputs, such as workspace.
    pub extra_bytes: Option<u64>,
    /// The time of the unfused baseline.
    pub baseline_ms: Option<f64>,
    pub baseline_extra_bytes: Option<u64>,
}

/// How result files spell an element type.
pub fn dtype_name(dtype: DType) -> String {
    match dtype {
        DType::F32 => "float32".into(),
        DType::F16 => "float16".into(),
        DType::Bf16 => "bfloat16".into(),
        other => other.to_string(),
    }
}

/// The facts of a run: the `# key=value` lines, apart from the format version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metadata(pub BTreeMap<String, String>);

impl Metadata {
    /// Describes a run of this build on `device`.
    pub fn new(device: &Device, tag: &str) -> Self {
        let info = device.info();
        let driver = match info.driver_version {
            Some((major, minor)) => format!("CUDA {major}.{minor}"),
            None => "none".into(),
        };
        Self::default()
            .with("device", &info.name)
            .with("multiprocessors", info.multiprocessors)
            .with("architecture", info.architecture)
            .with("driver", driver)
            .with("version", env!("CARGO_PKG_VERSION"))
            .with("kernel_build", crate::BUILD)
            .with("tag", tag)
    }

    /// Sets a fact. `key` is a lower-case word.
    pub fn with(mut self, key: &str, value: impl ToString) -> Self {
        self.0.insert(key.into(), value.to_string());
        self
    }

    /// A fact, unless it is absent or empty.
    pub fn get(&self, key: &str) -> Option<&str> {
        let value = self.0.get(key).map(String::as_str);
        value.filter(|value| !value.is_empty())
    }
}
