//! A kernel that starts before its producer has ended must still see what the producer writes.
//!
//! The norms signal their dependents as soon as they start, so one serves as the producer. It
//! writes the consumer's x and, as its very last row, the weight. The values change at every step.

use crate::{
    Architecture, Buffer,
    DType::Bf16,
    Device, Norm, Plan, Schedule, Stream,
    check::{Call, Case, Kind, Role, Role::*, image::first_difference, inputs::Inputs},
    reference::encode,
};
use anyhow::{Context, Result, ensure};

pub fn chains(device: &Device) -> Result<String> {
    const STEPS: usize = 16;
    let mut chains = 0;
    for (rows, columns) in [(7, 4096), (1023, 1024), (29, 17389)] {
        for consumer in consumers(rows, columns) {
            let context = || format!("{} ({:?})", consumer.name, consumer.options.schedule);
            check_chain(device, &consumer, STEPS).with_context(context)?;
            chains += 1;
        }
    }
    Ok(format!(
        "{chains} chains of {STEPS} steps saw their producer's new values every time"
    ))
}

fn consumers(rows: usize, columns: usize) -> Vec<Case> {
    let new = |kind| Case::new(kind, Bf16, rows, columns);
    let forward = new(Kind::Forward(Norm::Rms)).with(&[Weight]);
    vec![
        forward.clone().scheduled(Schedule::Tiled),
        forward.clone().scheduled(Schedule::Gather),
        forward.scheduled(Schedule::Persistent),
        new(Kind::Backward(Norm::Rms)).with(&[Weight, Dweight]),
        new(Kind::CrossEntropy).with(&[ClassWeights, Gradient]),
        new(Kind::CrossEntropyBackward).with(&[ClassWeights]),
    ]
}

/// The case with dependent launch on, where the architecture has it.
fn dependent(device: &Device, case: &Case) -> crate::Result<Case> {
    let plan = Plan {
        dependent_launch: device.info().architecture != Architecture::Sm80,
        ..Call::unplaced(case).plan(device)?
    };
    case.clone()
        .set(|it| it.options.plan = Some(plan))
        .planned(device)
}

fn check_chain(device: &Device, consumer: &Case, steps: usize) -> Result<()> {
    let stream = &Stream::new(device)?;
    let (rows, columns) = (consumer.rows, consumer.columns);
    let producer = Case::new(Kind::Forward(Norm::Rms), Bf16, rows + 1, columns).with(&[Rstd]);
    let (producer, consumer) = (dependent(device, &producer)?, dependent(device, consumer)?);

    let source = |seed| {
        let inputs = Inputs::new(&producer.clone().set(|it| it.seed = seed));
        Buffer::from_slice(stream, &encode(Bf16, &inputs.0[&X]))
    };
    let sources = [source(1)?, source(2)?];
    let (row_bytes, zeros) = (columns * Bf16.size(), |bytes| {
        Buffer::<u8>::zeros(stream, bytes)
    });
    let (produced, statistics) = (zeros((rows + 1) * row_bytes)?, zeros((rows + 1) * 4)?);
    let (targets, workspace) = (zeros(rows * 8)?, zeros(consumer.workspace_bytes)?);
    // Each step has its own outputs: the matrix, and after it the dweight or the loss.
    let small_output = (rows * row_bytes).next_multiple_of(256);
    let outputs = (0..steps + 2).map(|_| zeros(small_output + row_bytes));
    let outputs = outputs.collect::<crate::Result<Vec<_>>>()?;

    let at = |buffer: &Buffer<u8>| buffer.as_raw().address;
    let produce = |step: usize| {
        let address = |role| match role {
            X => at(&sources[step % 2]),
            Y => at(&produced),
            _ => at(&statistics),
        };
        // SAFETY: the buffers have the operands' sizes, and freeing one waits for the stream.
        unsafe { Call::new(&producer, address).launch(stream) }
    };
    let consume = |step: usize| {
        let address = |role: Role| match role {
            X | Dy | Logits => at(&produced),
            Weight | ClassWeights => at(&produced) + (rows * row_bytes) as u64,
            Rstd | Lse => at(&statistics),
            Targets => at(&targets),
            Workspace => at(&workspace),
            Dweight | Loss => at(&outputs[step]) + small_output as u64,
            _ => at(&outputs[step]),
        };
        // SAFETY: as above.
        unsafe { Call::new(&consumer, address).launch(stream) }
    };

    // The first two steps wait between the kernels, and so give the right results.
    for step in 0..outputs.len() {
        produce(step)?;
        if step < 2 {
            stream.synchronize()?;
        }
        consume(step)?;
        if step < 2 {
            stream.synchronize()?;
        }
    }
    let right = [outputs[0].to_vec(stream)?, outputs[1].to_vec(stream)?];
    ensure!(
        right[0] != right[1],
        "old and new values give the same result"
    );
    for (step, output) in outputs.iter().enumerate() {
        let difference = first_difference(&right[step % 2], &output.to_vec(stream)?);
        ensure!(
            difference.is_none(),
            "step {step} differs at byte {difference:?}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Launches do not overlap there, but it reports an access that comes before the wait.
    #[test]
    fn consumers_wait_on_the_simulator() {
        let device = Device::simulator(Architecture::Sm90, 0);
        for consumer in consumers(3, 72) {
            check_chain(&device, &consumer, 2).unwrap();
        }
    }
}
