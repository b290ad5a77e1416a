//! The first call of an operation, in which the driver compiles its kernels.

use super::reopen;
use crate::{
    Device, Stream,
    catalog::kinds_on,
    spec::{Call, Case},
    tools::check::{Tester, tester::launch},
};
use anyhow::{Context, Result};
use rowfuse_runtime::graph::Graph;
use std::{cell::OnceCell, time::Instant};

fn operations(device: &Device) -> impl Iterator<Item = (&'static str, Case)> {
    (kinds_on(device).into_iter()).flat_map(|kind| kind.every_kernel(64, 4096))
}

pub fn time(device: &Device, ordinal: u32) -> Result<String> {
    let mut times = Vec::new();
    for (name, case) in operations(device) {
        let first = OnceCell::new();
        let timed = |call: &Call, stream: &Stream| {
            let start = Instant::now();
            launch(call, stream)?;
            stream.synchronize()?;
            first.get_or_init(|| start.elapsed());
            Ok(())
        };
        let checked = Tester::new(&reopen(device, ordinal)?)?.check_with(&case, &timed);
        checked.context(case.name)?;
        times.extend(
            first
                .get()
                .map(|time| format!("{name} {} ms", time.as_millis())),
        );
    }
    let cache = match std::env::var("CUDA_CACHE_DISABLE").as_deref() {
        Ok("1") => "off",
        _ => "on",
    };
    Ok(format!(
        "with the driver's cache {cache}: {}",
        times.join(", ")
    ))
}

pub fn capture(device: &Device, ordinal: u32) -> Result<String> {
    let record = |call: &Call, stream: &Stream| Graph::capture(stream, || launch(call, stream));
    let replay = |call: &Call, stream: &Stream| {
        let graph = record(call, stream)?;
        // SAFETY: the tester keeps the operands live until the stream has run.
        unsafe { graph.replay(stream) }?;
        stream.synchronize()
    };
    let only_record = |call: &Call, stream: &Stream| record(call, stream).map(drop);
    for (_, case) in operations(device) {
        let mut tester = Tester::new(&reopen(device, ordinal)?)?;
        let checked = tester.check_with(&case, &replay);
        checked.with_context(|| case.name.clone())?;
        let untouched = tester.check_untouched(&case, &only_record);
        untouched.with_context(|| format!("{} ran during its capture", case.name))?;
    }
    Ok("each operation's first call was captured, and replayed right".into())
}
