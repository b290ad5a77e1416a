//! A kernel that starts before its producer has ended must still see what the producer writes.
//!
//! The norms signal their dependents as soon as they start, so one serves as the producer. It
//! writes the consumer's input and, as its very last row, the weight. The values change at every step.

use crate::{
    Architecture, Buffer,
    DType::Bf16,
    Device, Schedule, Stream,
    catalog::{kind, kinds},
    spec::{Case, Inputs, Role, Routes, reference::encode},
    tools::check::image::first_difference,
};
use anyhow::{Context, Result, ensure};
use rowfuse_ops::Extent;
use std::collections::BTreeMap;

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
    let mut all = Vec::new();
    for kind in kinds() {
        let usual = Case::usual(kind, Bf16, rows, columns);
        let schedules: &[_] = match kind.routes() {
            Routes::Scheduled => &[Schedule::Tiled, Schedule::Gather, Schedule::Persistent],
            _ => &[Schedule::Auto],
        };
        all.extend(schedules.iter().map(|&it| usual.clone().scheduled(it)));
        all.push(Case::full(kind, Bf16, rows, columns));
    }
    all
}

/// The case with dependent launch on, where the architecture has it.
fn dependent(device: &Device, case: &Case) -> crate::Result<Case> {
    let mut plan = case.unplaced().plan(device)?;
    plan.dependent_launch = device.info().architecture != Architecture::Sm80;
    case.clone()
        .set(|it| it.options.plan = Some(plan))
        .planned(device)
}

fn check_chain(device: &Device, consumer: &Case, steps: usize) -> Result<()> {
    let stream = &Stream::new(device)?;
    let (rows, columns) = (consumer.rows, consumer.columns);
    let producer = Case::new(kind("rms-fwd"), Bf16, rows + 1, columns).with(&["rstd"]);
    let (producer, consumer) = (dependent(device, &producer)?, dependent(device, consumer)?);

    let source = |seed| {
        let inputs = Inputs::new(&producer.clone().set(|it| it.seed = seed));
        Buffer::from_slice(stream, &encode(Bf16, &inputs.values["x"]))
    };
    let sources = [source(1)?, source(2)?];
    let (row_bytes, zeros) = (columns * Bf16.size(), |bytes| {
        Buffer::<u8>::zeros(stream, bytes)
    });
    let (produced, statistics) = (zeros((rows + 1) * row_bytes)?, zeros((rows + 1) * 4)?);
    let (targets, workspace) = (zeros(rows * 8)?, zeros(consumer.workspace_bytes)?);
    // Each step has a buffer of its own, with a place for every output.
    let (mut places, mut len) = (BTreeMap::new(), 0);
    for role in consumer.roles() {
        if consumer.is_output(role) && consumer.extent(role) != Extent::Workspace {
            let shape = consumer.shape(role);
            places.insert(role, len as u64);
            len += (shape.rows * shape.columns * shape.dtype.size()).next_multiple_of(256);
        }
    }
    let outputs = (0..steps + 2).map(|_| zeros(len));
    let outputs = outputs.collect::<crate::Result<Vec<_>>>()?;

    let at = |buffer: &Buffer<u8>| buffer.as_raw().address;
    let produce = |step: usize| {
        let address = |role| match role {
            "x" => at(&sources[step % 2]),
            "y" => at(&produced),
            _ => at(&statistics),
        };
        // SAFETY: the buffers have the operands' sizes, and freeing one waits for the stream.
        unsafe { producer.call(address).launch(stream) }
    };
    let consume = |step: usize| {
        let address = |role: Role| match consumer.extent(role) {
            _ if places.contains_key(role) => at(&outputs[step]) + places[role],
            // A divergence from itself, or under a mask of zeros, would be 0 at every step.
            _ if matches!(role, "teacher" | "mask") => at(&sources[0]),
            _ if consumer.declaration(role).1.indexing.is_some() => at(&targets),
            Extent::Workspace => at(&workspace),
            Extent::Rows | Extent::Table | Extent::List => at(&produced),
            Extent::PerColumn => at(&produced) + (rows * row_bytes) as u64,
            _ => at(&statistics),
        };
        // SAFETY: as above.
        unsafe { consumer.call(address).launch(stream) }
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
