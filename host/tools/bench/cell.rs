//! A cell of the matrix: what is run, on what data, and how many bytes that must move.

use super::{data::Data, shape::Shape, stopwatch::Method, suite::Suite};
use crate::{
    DType, Schedule,
    catalog::all_kinds,
    spec::{
        benchmark::{Benchmark, Calls, Quant, Recipe, Setting},
        unfused::Unfused,
    },
};
use clap::ValueEnum;
use rowfuse_ops::Extent;
use std::fmt;

/// A value of `--kinds`.
pub type Kind = &'static Benchmark;

/// Those of every operation.
pub fn benchmarks() -> Vec<Kind> {
    all_kinds()
        .iter()
        .flat_map(|kind| kind.benchmarks())
        .collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cell {
    pub suite: Suite,
    pub kind: Kind,
    pub quant: Quant,
    pub dtype: DType,
    pub shape: Shape,
    /// The K of a product.
    pub depth: usize,
    /// For the matrices. Weights are always normal.
    pub data: Data,
    pub recipe: Recipe,
    /// Whether the unfused baseline is timed too, if the kind has one.
    pub wants_baseline: bool,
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
    pub fn calls(&self) -> Calls {
        let mut calls = (self.kind.calls)(&Setting {
            dtype: self.dtype,
            rows: self.shape.rows,
            columns: self.shape.columns,
            depth: self.depth,
            quant: self.quant,
            recipe: self.recipe,
        });
        for case in calls.setup.iter_mut().chain(&mut calls.timed) {
            case.options.schedule = self.schedule;
        }
        calls
    }

    pub fn weight_dtype(&self) -> Option<DType> {
        let case = &self.calls().timed[0];
        case.has("weight").then(|| case.shape("weight").dtype)
    }

    pub fn baseline(&self) -> Option<&'static Unfused> {
        self.kind.baseline.filter(|_| self.wants_baseline)
    }

    /// Every operand of the timed calls once, but for indices, single values and the workspace.
    pub fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        for case in self.calls().timed {
            for role in case.roles() {
                let ((_, operand), shape) = (case.declaration(role), case.shape(role));
                let is_small = matches!(operand.extent, Extent::One | Extent::Workspace);
                let side = match operand.is_output() {
                    _ if is_small || operand.indexing.is_some() => continue,
                    true => &mut traffic.written,
                    false => &mut traffic.read,
                };
                *side += shape.rows * shape.columns * shape.dtype.size();
            }
        }
        traffic
    }

    /// Its kind in a table or a file, which have no column for K.
    pub fn kind_name(&self) -> String {
        match self.kind.is_product {
            true => format!("{}_k{}", self.kind.name, self.depth),
            false => self.kind.name.into(),
        }
    }

    pub fn flops(&self) -> Option<usize> {
        if self.kind.is_product {
            return Some(self.shape.elements().saturating_mul(2 * self.depth));
        }
        Some(self.shape.rows * self.kind.flops?(self.shape.columns))
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, quant) = (self.kind_name(), name(&self.quant));
        write!(formatter, "{kind} {} {quant} {}", self.dtype, self.shape)
    }
}

/// How flags and result files spell a value.
pub fn name(value: &impl ValueEnum) -> String {
    let possible = value.to_possible_value();
    possible.map_or_else(String::new, |possible| possible.get_name().into())
}
