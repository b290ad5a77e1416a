//! What only a GPU can show: 64-bit offsets, streams, graphs and overlapping launches.

mod dependent;
mod first_call;
mod huge;
mod streams;

use crate::{Device, Error};

/// A named experiment. It returns what it saw.
pub struct Proof {
    pub name: &'static str,
    body: fn(&Device) -> anyhow::Result<String>,
}

pub enum Outcome {
    Passed(String),
    /// The device has too little memory.
    Skipped(String),
    Failed(anyhow::Error),
}

pub const PROOFS: &[Proof] = &[
    Proof::new("proof/first-call", first_call::time),
    Proof::new("proof/graph", first_call::capture),
    Proof::new("proof/wrong-stream", streams::wrong_stream),
    Proof::new("proof/threads", streams::threads),
    Proof::new("proof/dependent-launch", dependent::chains),
    Proof::new("proof/out-of-memory", streams::out_of_memory),
    Proof::new("proof/huge", huge::many_elements),
    Proof::new("proof/widest", huge::widest_rows),
];

impl Proof {
    const fn new(name: &'static str, body: fn(&Device) -> anyhow::Result<String>) -> Self {
        Self { name, body }
    }

    pub fn run(&self, device: &Device) -> Outcome {
        match (self.body)(device) {
            Ok(what) => Outcome::Passed(what),
            Err(error) => match error.downcast_ref() {
                Some(Error::OutOfMemory { .. }) => Outcome::Skipped(format!("{error:#}")),
                _ => Outcome::Failed(error),
            },
        }
    }
}

/// The same device, with no kernel loaded.
fn reopen(device: &Device) -> crate::Result<Device> {
    let architecture = device.info().architecture;
    match device.is_simulator() {
        true => Ok(Device::simulator(architecture, 0)),
        false => Device::cuda_with(0, architecture),
    }
}
