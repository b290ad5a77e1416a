//! Calls go to the caller's stream, from any thread, and outlive an error.

use super::reopen;
use crate::{
    Buffer,
    DType::Bf16,
    Device, Error, Norm, Schedule, Stream, bf16,
    catalog::kinds_on,
    raw::{Matrix, NormForward, Operation},
    spec::{Call, Case, Inputs},
    tools::check::{Tester, runner::in_parallel, tester::launch, verdict::check_same},
};
use anyhow::{Context, Result, bail, ensure};
use rowfuse_runtime::graph::Graph;
use std::sync::Barrier;

const THREADS: usize = 8;

/// A norm on any other stream would miss the capture, and the replay would leave y cleared.
pub fn wrong_stream(device: &Device) -> Result<String> {
    const ROWS: usize = 64;
    const COLUMNS: usize = 1024;
    /// Two of these bytes are the bf16 -6.
    const NEGATIVE: u8 = 0xC0;

    let stream = Stream::new(device)?;
    for schedule in [Schedule::Tiled, Schedule::Gather, Schedule::Persistent] {
        let mut x = Buffer::<bf16>::zeros(&stream, ROWS * COLUMNS)?;
        let mut y = Buffer::<bf16>::zeros(&stream, ROWS * COLUMNS)?;
        let rows =
            |buffer: &Buffer<bf16>| Matrix::new(buffer.as_raw().address, Bf16, ROWS, COLUMNS);
        let mut norm = NormForward::new(Norm::Rms, rows(&x), rows(&y), 0.0);
        norm.options.schedule = schedule;
        let graph = Graph::capture(&stream, || {
            x.fill_bytes(&stream, NEGATIVE)?;
            // SAFETY: x and y outlive the graph's one replay.
            unsafe { norm.launch(&stream) }
        })?;
        y.fill_bytes(&stream, 0)?;
        // SAFETY: as above.
        unsafe { graph.replay(&stream) }?;
        let wrong = y.to_vec(&stream)?.into_iter().find(|&y| y != bf16::NEG_ONE);
        ensure!(wrong.is_none(), "{schedule:?} gave {wrong:?}, not -1");
    }
    Ok("a fill and a norm, captured on a non-blocking stream, replayed in order".into())
}

pub fn threads(device: &Device, ordinal: u32) -> Result<String> {
    const LAUNCHES: usize = 50;
    let cases = race(device, ordinal, &[(300, 1024), (29, 17389)], LAUNCHES)?;
    Ok(format!(
        "{THREADS} threads ran {cases} cases {LAUNCHES} times each, to the same bits"
    ))
}

/// The threads share a fresh device, so they also race to load each kernel.
fn race(
    device: &Device,
    ordinal: u32,
    shapes: &[(usize, usize)],
    launches: usize,
) -> Result<usize> {
    let mut expected = Vec::new();
    let mut tester = Tester::new(device)?;
    for &(rows, columns) in shapes {
        for (_, case) in kinds_on(device)
            .iter()
            .flat_map(|kind| kind.every_kernel(rows, columns))
        {
            tester.check(&case).with_context(|| case.name.clone())?;
            let case = case.planned(device)?;
            let inputs = Inputs::new(&case);
            expected.push((tester.outputs(&case, &inputs, &launch)?, case, inputs));
        }
    }

    let (fresh, start) = (reopen(device, ordinal)?, Barrier::new(THREADS));
    let repeat =
        |call: &Call, stream: &Stream| (0..launches).try_for_each(|_| launch(call, stream));
    let work = || {
        start.wait();
        let mut tester = Tester::new(&fresh)?;
        expected.iter().try_for_each(|(expected, case, inputs)| {
            let found = tester.outputs(case, inputs, &repeat);
            let same = found.and_then(|found| check_same(case, expected, &found));
            same.with_context(|| case.name.clone())
        })
    };
    in_parallel(THREADS, work).collect::<Result<()>>()?;
    Ok(expected.len())
}

pub fn out_of_memory(device: &Device) -> Result<String> {
    let too_many = 2 * device.info().memory_bytes;
    let mut tester = Tester::new(device)?;
    for kind in kinds_on(device) {
        match Buffer::<u8>::uninitialized(device, too_many) {
            Err(Error::OutOfMemory { bytes }) if bytes == too_many => {}
            other => bail!("asking for {too_many} bytes gave {other:?}"),
        }
        let case = Case::usual(kind, Bf16, 8, 1024);
        tester.check(&case).context(case.name)?;
    }
    Ok("each operation worked straight after a failed allocation".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Architecture;

    #[test]
    fn threads_share_a_simulator() {
        race(&Device::simulator(Architecture::Sm90, 0), 0, &[(3, 75)], 2).unwrap();
    }

    #[test]
    fn the_simulator_outlives_a_failed_allocation() {
        out_of_memory(&Device::simulator(Architecture::Sm90, 0)).unwrap();
    }
}
