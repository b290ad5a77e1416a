//! A cell of the matrix: what is run, on what data, and how many bytes that must move.

use super::{data::Data, shape::Shape, stopwatch::Method, suite::Suite};
use crate::{DType, Norm, Rounding, Schedule};
use clap::ValueEnum;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Kind {
    Fwd,
    Bwd,
    FwdBwd,
    AddFwd,
    FwdTiled,
    FwdGather,
    FwdPersistent,
    LnFwd,
    LnBwd,
    Ce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kernel {
    #[value(name = "rmsnorm", aliases = ["rms_norm", "rms"])]
    RmsNorm,
    #[value(name = "layernorm", aliases = ["layer_norm", "ln"])]
    LayerNorm,
    #[value(name = "cross_entropy", aliases = ["crossentropy", "ce"])]
    CrossEntropy,
}

/// The form of a forward's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Quant {
    None,
    Fp8,
    /// FP8, and a transposed copy of it.
    #[value(name = "fp8_t", alias = "fp8t")]
    Fp8Transposed,
}

impl Kind {
    pub fn kernel(self) -> Kernel {
        match self {
            Self::LnFwd | Self::LnBwd => Kernel::LayerNorm,
            Self::Ce => Kernel::CrossEntropy,
            _ => Kernel::RmsNorm,
        }
    }

    pub fn times_forward(self) -> bool {
        !matches!(self, Self::Bwd | Self::LnBwd)
    }

    pub fn times_backward(self) -> bool {
        matches!(self, Self::Bwd | Self::LnBwd | Self::FwdBwd | Self::Ce)
    }

    /// The schedule that is part of the kind's name.
    pub fn schedule(self) -> Option<Schedule> {
        match self {
            Self::FwdTiled => Some(Schedule::Tiled),
            Self::FwdGather => Some(Schedule::Gather),
            Self::FwdPersistent => Some(Schedule::Persistent),
            _ => None,
        }
    }
}

/// Whether a norm has a weight, and LayerNorm a bias too, and in what type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parameters {
    Absent,
    LikeX,
    F32,
}

/// What all the cells of a suite share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recipe {
    /// For x, the residual, dy and the logits. Weights are always normal.
    pub data: Data,
    pub eps: f32,
    pub parameters: Parameters,
    pub rounding: Rounding,
    /// Whether a forward stores rstd, and the mean, though no backward follows.
    pub stores_statistics: bool,
    /// Whether the unfused baseline is timed too, for the kinds that have one.
    pub baseline: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cell {
    pub suite: Suite,
    pub kind: Kind,
    pub quant: Quant,
    pub dtype: DType,
    pub shape: Shape,
    pub recipe: Recipe,
    pub schedule: Schedule,
    pub tuned: bool,
    pub method: Method,
}

/// Useful bytes: those that the operation cannot avoid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Traffic {
    pub read: usize,
    pub written: usize,
}

impl Traffic {
    pub fn total(self) -> usize {
        self.read + self.written
    }
}

impl Cell {
    /// `None` for cross-entropy.
    pub fn norm(&self) -> Option<Norm> {
        match self.kind.kernel() {
            Kernel::RmsNorm => Some(Norm::Rms),
            Kernel::LayerNorm => Some(Norm::Layer),
            Kernel::CrossEntropy => None,
        }
    }

    pub fn weight_dtype(&self) -> Option<DType> {
        self.norm().and(match self.recipe.parameters {
            Parameters::Absent => None,
            Parameters::LikeX => Some(self.dtype),
            Parameters::F32 => Some(DType::F32),
        })
    }

    pub fn stores_statistics(&self) -> bool {
        let asked = self.recipe.stores_statistics || self.quant != Quant::None;
        self.kind.times_backward() || (asked && self.kind != Kind::AddFwd)
    }

    pub fn has_baseline(&self) -> bool {
        self.recipe.baseline && matches!(self.kind, Kind::FwdBwd | Kind::Ce)
    }

    pub fn traffic(&self) -> Traffic {
        let Shape { rows, columns } = self.shape;
        let matrix = self.shape.elements() * self.dtype.size();
        let Some(norm) = self.norm() else {
            return Traffic {
                read: matrix,
                written: matrix,
            };
        };
        let weight = columns * self.weight_dtype().map_or(0, DType::size);
        // LayerNorm has a bias beside the weight, and a mean beside rstd.
        let pairs = if norm == Norm::Layer { 2 } else { 1 };
        let statistics = usize::from(self.stores_statistics()) * pairs * 4 * rows;

        let mut traffic = Traffic::default();
        if self.kind.times_forward() {
            let residual = usize::from(self.kind == Kind::AddFwd) * matrix;
            let y = match self.quant {
                Quant::None => matrix,
                Quant::Fp8 => self.shape.elements(),
                Quant::Fp8Transposed => 2 * self.shape.elements(),
            };
            traffic.read += matrix + residual + pairs * weight;
            traffic.written += y + residual + statistics;
        }
        if self.kind.times_backward() {
            traffic.read += 2 * matrix + weight + statistics;
            traffic.written += matrix + pairs * weight;
        }
        traffic
    }

    /// The operations of a plain RMSNorm forward. No count is defined for the other kinds.
    pub fn flops(&self) -> Option<usize> {
        let is_plain = self.kind == Kind::Fwd || self.kind.schedule().is_some();
        is_plain.then(|| self.shape.rows * (4 * self.shape.columns + 2))
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, quant) = (name(&self.kind), name(&self.quant));
        write!(formatter, "{kind} {} {quant} {}", self.dtype, self.shape)
    }
}

/// How flags and result files spell a value.
pub fn name(value: &impl ValueEnum) -> String {
    let possible = value.to_possible_value();
    possible.map_or_else(String::new, |possible| possible.get_name().into())
}
