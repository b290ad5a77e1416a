//! What only a GPU can show: 64-bit offsets, streams, graphs and overlapping launches.

mod dependent;
mod first_call;
mod huge;
mod streams;

use crate::{Device, Error};

/// A named experiment. It returns what it saw.
pub struct Proof {
    pub name: &'static str,
    body: Body,
}

/// It gets the device and its number among the GPUs.
type Body = fn(&Device, u32) -> anyhow::Result<String>;

pub enum Outcome {
    Passed(String),
    /// The device has too little memory.
    Skipped(String),
    Failed(anyhow::Error),
}

pub const PROOFS: &[Proof] = &[
    Proof::new("proof/first-call", first_call::time),
    Proof::new("proof/graph", first_call::capture),
    Proof::new("proof/wrong-stream", |device, _| {
        streams::wrong_stream(device)
    }),
    Proof::new("proof/threads", streams::threads),
    Proof::new("proof/dependent-launch", |device, _| {
        dependent::chains(device)
    }),
    Proof::new("proof/out-of-memory", |device, _| {
        streams::out_of_memory(device)
    }),
    Proof::new("proof/huge", |device, _| huge::many_elements(device)),
    Proof::new("proof/widest", |device, _| huge::widest_rows(device)),
];

impl Proof {
    const fn new(name: &'static str, body: Body) -> Self {
        Self { name, body }
    }

    /// `ordinal` is the number that `device` was opened by.
    pub fn run(&self, device: &Device, ordinal: u32) -> Outcome {
        match (self.body)(device, ordinal) {
            Ok(what) => Outcome::Passed(what),
            Err(error) => match error.downcast_ref() {
                Some(Error::OutOfMemory { .. }) => Outcome::Skipped(format!("{error:#}")),
                _ => Outcome::Failed(error),
            },
        }
    }
}

/// The same device, with no kernel loaded.
fn reopen(device: &Device, ordinal: u32) -> crate::Result<Device> {
    let architecture = device.info().architecture;
    match device.is_simulator() {
        true => Ok(Device::simulator(architecture, 0)),
        false => Device::cuda_with(ordinal, architecture),
    }
}
