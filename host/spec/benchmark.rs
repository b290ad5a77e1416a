//! How an operation describes one kind of cell of `rowfuse bench`.

use super::{Case, Kind, unfused::Unfused};
use rowfuse_ops::Schedule;
use rowfuse_rows::BlockScales;
use rowfuse_runtime::DType;

const BLOCK_COLUMNS: usize = BlockScales::COLUMNS;

/// A value of `--kinds`. The bytes that it must move follow from its calls' operands.
#[derive(Clone, Copy, Debug)]
pub struct Benchmark {
    pub name: &'static str,
    /// Its value of `--kernel`, then the other spellings of that.
    pub family: &'static [&'static str],
    pub times_forward: bool,
    pub times_backward: bool,
    pub calls: fn(&Setting) -> Calls,
    /// The schedule that is part of its name.
    pub schedule: Option<Schedule>,
    /// The operations for a row of so many columns, where a count is defined.
    pub flops: Option<fn(usize) -> usize>,
    /// Whether it has a K, and is measured in TFLOP/s and not against a copy.
    pub is_product: bool,
    pub baseline: Option<&'static Unfused>,
}

impl Benchmark {
    pub const fn forward(
        name: &'static str,
        family: &'static [&'static str],
        calls: fn(&Setting) -> Calls,
    ) -> Self {
        Self {
            name,
            family,
            times_forward: true,
            times_backward: false,
            calls,
            schedule: None,
            flops: None,
            is_product: false,
            baseline: None,
        }
    }

    pub const fn backward(
        name: &'static str,
        family: &'static [&'static str],
        calls: fn(&Setting) -> Calls,
    ) -> Self {
        Self {
            times_forward: false,
            times_backward: true,
            ..Self::forward(name, family, calls)
        }
    }

    pub const fn product(self) -> Self {
        Self {
            is_product: true,
            ..self
        }
    }

    /// Whether it writes FP8 when it is asked for `quant`.
    pub fn has_form(&self, quant: Quant, recipe: Recipe) -> bool {
        let calls = (self.calls)(&Setting {
            dtype: DType::Bf16,
            rows: 1,
            columns: BLOCK_COLUMNS,
            depth: 1,
            quant,
            recipe,
        });
        let writes_fp8 = |case: &Case| case.has("y") && case.shape("y").dtype == DType::E4M3;
        calls.timed.iter().any(writes_fp8)
    }
}

impl PartialEq for Benchmark {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

/// The calls of a cell. Operands of one name and size are one buffer in all of them.
pub struct Calls {
    /// Made once and not timed, such as the forward that gives a backward its statistics.
    pub setup: Option<Case>,
    pub timed: Vec<Case>,
}

impl Calls {
    pub fn of(timed: Case) -> Self {
        Self {
            setup: None,
            timed: vec![timed],
        }
    }

    /// The usual `backward`, which reads what the usual `forward` has stored.
    pub fn after(setting: &Setting, forward: Kind, backward: Kind) -> Self {
        Self {
            setup: Some(setting.usual(forward)),
            ..Self::of(setting.usual(backward))
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Case> {
        self.setup.iter().chain(&self.timed)
    }
}

/// What a suite and the flags ask of a cell. An operation ignores what it has no use for.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    /// The K of a product.
    pub depth: usize,
    pub quant: Quant,
    pub recipe: Recipe,
}

impl Setting {
    pub fn usual(&self, kind: Kind) -> Case {
        Case::usual(kind, self.dtype, self.rows, self.columns)
    }
}

/// The form of a forward's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Quant {
    None,
    Fp8,
    /// FP8, and a transposed copy of it.
    #[value(name = "fp8_t", alias = "fp8t")]
    Fp8Transposed,
    /// FP8, with a scale for each row.
    #[value(name = "fp8_row")]
    Fp8Row,
    /// FP8, with a scale for each block of 128 columns.
    #[value(name = "fp8_block")]
    Fp8Block,
}

impl Quant {
    pub fn suits(self, columns: usize) -> bool {
        self != Self::Fp8Block || columns.is_multiple_of(BLOCK_COLUMNS)
    }
}

/// What all the calls of a suite share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recipe {
    pub eps: f32,
    pub parameters: Parameters,
    pub rounds_before_weight: bool,
    /// Whether a forward stores its statistics, though no backward follows.
    pub stores_statistics: bool,
}

/// Whether there are weights, and in what type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parameters {
    Absent,
    LikeX,
    F32,
}
