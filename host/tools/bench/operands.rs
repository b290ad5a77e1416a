//! One set of a cell's buffers, and the calls that are made on it.

use super::data::{Carver, Data};
use crate::{
    raw::{Array, Matrix},
    spec::{Call, Case, Role, benchmark::Calls},
};
use rowfuse_ops::{Access, Extent};
use rowfuse_runtime::timing::Footprint;
use std::collections::HashMap;

pub struct Operands {
    pub inputs: Vec<(Array, Data)>,
    pub setup: Option<Call>,
    pub timed: Vec<Call>,
    pub footprint: Footprint,
}

impl Operands {
    /// The set that starts at `base`. Its matrices hold `data`.
    pub fn at(calls: &Calls, data: Data, base: u64) -> Self {
        let (mut carver, mut inputs) = (Carver::new(base), Vec::new());
        let mut addresses = HashMap::new();
        let mut place = |case: &Case| {
            let key = |role| {
                let (host, _) = case.host(role);
                let shape = case.shape(host);
                (host, shape.dtype, shape.rows * shape.columns)
            };
            for role in case.roles() {
                let (_, dtype, len) = key(role);
                addresses.entry(key(role)).or_insert_with(|| {
                    let array = carver.array(dtype, len);
                    inputs.extend(first_values(case, role, data).map(|data| (array, data)));
                    array.address
                });
            }
            case.call(|role| addresses[&key(role)])
        };
        let setup = calls.setup.as_ref().map(&mut place);
        let timed = calls.timed.iter().map(place).collect();
        Self {
            inputs,
            setup,
            timed,
            footprint: carver.footprint,
        }
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.setup.iter().chain(&self.timed)
    }
}

/// What an operand holds at first, unless it is only written.
fn first_values(case: &Case, role: Role, of_matrices: Data) -> Option<Data> {
    let (index, _) = case.declaration(role);
    let (operand, _) = case.unplaced().operands()[index];
    Some(match (operand.access, operand.extent) {
        (Access::Write, _) => return None,
        _ if let Some(indexing) = operand.indexing => Data::Targets {
            classes: indexing.limit as u32,
        },
        (Access::Update, _) => Data::Constant(0.0),
        (_, Extent::One) => Data::Constant(1.0),
        (_, Extent::Rows | Extent::Table) => of_matrices,
        _ => Data::Normal { deviation: 1.0 },
    })
}

/// The operands that a call has, each with its declaration.
pub fn present(call: &Call) -> impl Iterator<Item = (rowfuse_ops::Operand, Matrix)> + use<> {
    let operands = call.operands().into_iter();
    operands.filter_map(|(operand, matrix)| Some((operand, matrix?)))
}
