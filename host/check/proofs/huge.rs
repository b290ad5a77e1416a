//! Operands too large for 32-bit offsets, and the widest rows.
//!
//! A huge call is a small case spread out: its rows lie where an offset would wrap, in a background
//! of zeros that adds nothing to any sum. So the small case's reference holds for the huge call.

use crate::{
    Buffer,
    DType::{Bf16, E4M3, F32},
    Device, Norm, Schedule, Stream,
    check::{
        Call, Case, Kind, Role, Role::*, Runner, Values, expected::Expected, image::Outputs,
        inputs::Inputs, operand::Extent, tester::NAN_POISON, verdict::check_values,
    },
    reference::{decode, encode},
};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;

/// The rows of a small case.
const SAMPLES: usize = 8;

pub fn many_elements(device: &Device) -> Result<String> {
    let samples = samples(256, 128_256);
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
    let cases = Kind::ALL.map(|kind| Case::usual(kind, F32, 1, COLUMNS));
    let cases = cases.map(|case| match case.has(Targets) {
        true => case.holding(Targets, (COLUMNS - 1) as f64),
        false => case,
    });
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

fn samples(columns: usize, classes: usize) -> Vec<Case> {
    let norm = |kind| Case::usual(kind, Bf16, SAMPLES, columns);
    // The background's targets are 0, and so are ignored.
    let loss = |kind| {
        let targets = Values::new(move |row, _| (classes - 1 - row) as f64);
        let case = Case::usual(kind, Bf16, SAMPLES, classes).holding(Targets, targets);
        case.set(|it| it.loss.ignore_index = 0)
    };
    let ending = |last: f64| Values::new(move |row, _| if row == SAMPLES - 1 { last } else { 1.0 });
    let forward = norm(Kind::Forward(Norm::Rms));
    let ones = forward
        .clone()
        .holding(Weight, 1.0)
        .holding(X, ending(-2.0));
    vec![
        ones.giving_exactly(Y, ending(-1.0)),
        forward.clone().scheduled(Schedule::Tiled),
        forward.clone().scheduled(Schedule::Gather),
        forward.clone().scheduled(Schedule::Persistent),
        forward.quantized(E4M3).with(&[Transposed]),
        norm(Kind::Forward(Norm::Layer)).holding(Bias, 0.0),
        norm(Kind::Backward(Norm::Rms)),
        norm(Kind::Backward(Norm::Layer)),
        loss(Kind::CrossEntropy),
        loss(Kind::CrossEntropyBackward),
    ]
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

    let call = Call::new(&huge, |role| memory.buffers[&role].as_raw().address);
    // SAFETY: each buffer has its operand's size, and the reads below wait for the stream.
    unsafe { call.launch(&memory.stream) }?;

    let mut outputs = Outputs::new();
    for role in huge.roles() {
        if huge.is_output(role) && role != Workspace {
            outputs.insert(role, memory.read(role, &places)?);
        }
    }
    check_values(sample, &Expected::new(sample, &inputs), &outputs)?;

    let output = huge.kind.input_and_output().1;
    let background = memory.read(output, &[2, last / 3, last / 2 + 2, last - 2])?;
    let background = decode(huge.shape(output).dtype, &background);
    ensure!(
        background.iter().all(|&value| value == 0.0),
        "a row of zeros has a wrong {output:?}"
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
        for sample in samples(16, 24) {
            check_spread_out(&device, &sample, 1000).unwrap();
        }
    }
}
