//! `cargo bench -p host`: the main kernels by GPU events, and the host's cost for each call.

mod parts {
    pub mod bare_launch;
    pub mod device_time;
    pub mod host_cost;
}

use criterion::Criterion;
use rowfuse::{Device, Error, Stream};
use std::time::Duration;

fn main() -> anyhow::Result<()> {
    let device = match Device::cuda(0) {
        Err(absent @ Error::NoDevice { .. }) => {
            println!("nothing was measured, since these benchmarks need a GPU: {absent}");
            return Ok(());
        }
        device => device?,
    };
    println!("device: {device:?}");
    let stream = Stream::new(&device)?;
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(600))
        .sample_size(30)
        .nresamples(10_000)
        .configure_from_args();
    parts::device_time::run(&mut criterion, &stream)?;
    parts::host_cost::run(&mut criterion, &stream)?;
    criterion.final_summary();
    Ok(())
}
