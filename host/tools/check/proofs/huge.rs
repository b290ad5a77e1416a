//! Operands too large for 32-bit offsets, and the widest rows.
//!
//! A huge call is a small case spread out: its rows lie where an offset would wrap, in a background
//! of zeros that adds nothing to any sum. So the small case's reference holds for the huge call.

use crate::{
    Buffer,
    DType::{Bf16, F32},
    Device, Stream,
    catalog::kinds,
    spec::{
        Case, Inputs, Kind, Role,
        reference::{decode, encode},
    },
    tools::check::{Runner, image::Outputs, tester::NAN_POISON, verdict::check_values},
};
use anyhow::{Context, Result, ensure};
use rowfuse_ops::Extent;
use std::collections::BTreeMap;

/// The rows of a small case.
const SAMPLES: usize = 8;

pub fn many_elements(device: &Device) -> Result<String> {
    let samples = samples(256);
    for sample in &samples {
        let context = || format!("{} ({:?})", sample.name, sample.options.schedule);
        check_spread_out(device, sample, 1 << 32).with_context(context)?;
    }
    Ok(format!(
        "{} calls on more than 2^32 elements",
        samples.len()
    ))
}

pub fn widest_rows(device: &Device) -> Result<String> {
    const COLUMNS: usize = (1 << 24) + 3;
    let widest = |kind| {
        let case = Case::usual(kind, F32, 1, COLUMNS);
        let operands = case.unplaced().operands().into_iter();
        operands.fold(case, |case, (operand, given)| {
            match given.and(operand.indexing) {
                Some(indexing) => case.holding(operand.name, (indexing.limit - 1) as f64),
                None => case,
            }
        })
    };
    let cases: Vec<_> = kinds().into_iter().map(widest).collect();
    // The reference needs gigabytes for each.
    let jobs = 3.try_into().ok();
    let runner = Runner {
        jobs,
        ..Runner::default()
    };
    match runner.run(device, &cases)?.failures.pop() {
        Some(failure) => Err(failure.error.context(failure.name)),
        None => Ok(format!("each operation on a row of {COLUMNS}")),
    }
}

fn samples(columns: usize) -> Vec<Case> {
    let samples = |kind: Kind| kind.among_zeros(Case::usual(kind, Bf16, SAMPLES, columns));
    kinds().into_iter().flat_map(samples).collect()
}

/// Runs `sample` in a call whose last row is the first to start at element `limit` or later.
fn check_spread_out(device: &Device, sample: &Case, limit: usize) -> Result<()> {
    let last = limit.div_ceil(sample.columns);
    let places = [
        0,
        1,
        last / 4,
        last / 4 + 1,
        last / 2,
        last / 2 + 1,
        last - 1,
        last,
    ];
    let huge = sample
        .clone()
        .set(|it| it.rows = last + 1)
        .planned(device)?;
    let mut memory = Memory::new(device, &huge)?;
    let inputs = Inputs::new(sample);
    memory.write(&inputs, &places)?;

    let call = huge.call(|role| memory.buffers[&role].as_raw().address);
    // SAFETY: each buffer has its operand's size, and the reads below wait for the stream.
    unsafe { call.launch(&memory.stream) }?;

    let mut outputs = Outputs::new();
    for role in huge.roles() {
        if huge.is_output(role) && huge.extent(role) != Extent::Workspace {
            outputs.insert(role, memory.read(role, &places)?);
        }
    }
    check_values(sample, &inputs, &outputs)?;

    let output = huge.kind.input_and_output().1;
    let background = memory.read(output, &[2, last / 3, last / 2 + 2, last - 2])?;
    let background = decode(huge.shape(output).dtype, &background);
    ensure!(
        background.iter().all(|&value| value == 0.0),
        "a row of zeros has a wrong {output}"
    );
    Ok(())
}

/// The operands of a huge call: the inputs zero, and the outputs poisoned.
struct Memory<'a> {
    case: &'a Case,
    stream: Stream,
    buffers: BTreeMap<Role, Buffer<u8>>,
}

impl<'a> Memory<'a> {
    fn new(device: &Device, case: &'a Case) -> crate::Result<Self> {
        let (stream, mut buffers) = (Stream::new(device)?, BTreeMap::new());
        for role in case.roles() {
            let shape = case.shape(role);
            let bytes = shape.rows * shape.columns * shape.dtype.size();
            let mut buffer = Buffer::uninitialized(device, bytes)?;
            buffer.fill_bytes(&stream, if case.is_output(role) { NAN_POISON } else { 0 })?;
            buffers.insert(role, buffer);
        }
        Ok(Self {
            case,
            stream,
            buffers,
        })
    }

    fn write(&mut self, inputs: &Inputs, rows: &[usize]) -> crate::Result<()> {
        for (&role, buffer) in &mut self.buffers {
            let Some(values) = inputs.get(role) else {
                continue;
            };
            let bytes = encode(self.case.shape(role).dtype, values);
            let rows = if self.case.goes_by_row(role) {
                rows
            } else {
                &[0]
            };
            for (row, bytes) in rows.iter().zip(bytes.chunks(bytes.len() / rows.len())) {
                buffer.write(&self.stream, row * bytes.len(), bytes)?;
            }
        }
        Ok(())
    }

    /// What an output would be if the call had only `rows`.
    fn read(&self, role: Role, rows: &[usize]) -> crate::Result<Vec<u8>> {
        let (buffer, all_rows) = (&self.buffers[&role], self.case.rows);
        let mut bytes = Vec::new();
        if self.case.extent(role) == Extent::Transposed {
            for column in 0..self.case.columns {
                for at in rows.iter().map(|row| column * all_rows + row) {
                    bytes.extend(buffer.read(&self.stream, at..at + 1)?);
                }
            }
        } else if self.case.goes_by_row(role) {
            let len = buffer.len() / all_rows;
            for row in rows {
                bytes.extend(buffer.read(&self.stream, row * len..(row + 1) * len)?);
            }
        } else {
            bytes = buffer.to_vec(&self.stream)?;
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Architecture;

    #[test]
    fn a_background_of_zeros_changes_no_result() {
        let device = Device::simulator(Architecture::Sm90, 0);
        for sample in samples(16) {
            check_spread_out(&device, &sample, 60 * sample.columns + 1).unwrap();
        }
    }
}
