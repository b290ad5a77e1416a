//! Each detector catches a kernel that is broken on purpose, and passes its correct twin.
//!
//! The kernels call the device's unsafe functions as they please: under the simulator, a broken
//! promise is a fault and never undefined behaviour.
#![allow(clippy::undocumented_unsafe_blocks)]

mod atomics;
mod barriers;
mod copies;
mod global_memory;
mod launches;
mod mbarriers;
mod pipelines;
mod shared_memory;
mod slices;

use rowfuse_device::{Grid, thread};
use rowfuse_simulator::{Fault, Report, Simulator};
use std::mem::discriminant;

/// A verdict must not depend on the order in which threads run.
const SEEDS: std::ops::Range<u64> = 0..12;

/// Sets up and makes one launch.
trait Scenario: Fn(&Simulator) -> Result<(), Fault> {}
impl<F: Fn(&Simulator) -> Result<(), Fault>> Scenario for F {}

#[track_caller]
fn passes(scenario: impl Scenario) {
    for seed in SEEDS {
        if let Err(fault) = scenario(&Simulator::new(seed)) {
            panic!("seed {seed}: {fault}");
        }
    }
}

/// The scenario ends in a fault of this kind, whose message holds all of `phrases`.
#[track_caller]
fn fails(kind: fn(Report) -> Fault, phrases: &[&str], scenario: impl Scenario) {
    let Err(Fault::OutOfBounds(any_report)) = Simulator::new(0).write(0, &[0]) else {
        panic!("address 0 can be written");
    };
    let kind = discriminant(&kind(any_report));
    for seed in SEEDS {
        let Err(fault) = scenario(&Simulator::new(seed)) else {
            panic!("seed {seed}: no fault");
        };
        let message = fault.to_string();
        assert_eq!(discriminant(&fault), kind, "seed {seed}: {message}");
        for phrase in ["block ", "thread "].iter().chain(phrases) {
            assert!(message.contains(phrase), "no {phrase:?} in: {message}");
        }
    }
}

/// One block of two warps, with 16 bytes of shared memory for each thread.
fn two_warps() -> Grid {
    Grid::new(1, 64).with_shared_bytes(64 * 16)
}

/// A scenario that needs no device memory.
fn on_two_warps(body: impl Fn(u32)) -> impl Scenario {
    move |gpu: &Simulator| gpu.launch(&two_warps(), &|| body(thread::thread_idx_x()))
}

/// An allocation whose byte `i` is `i % 256`.
fn counting_bytes(gpu: &Simulator, len: usize) -> u64 {
    let address = gpu.allocate(len).unwrap();
    let bytes: Vec<u8> = (0..len).map(|index| index as u8).collect();
    gpu.write(address, &bytes).unwrap();
    address
}
