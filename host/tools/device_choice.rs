//! The `--device` flag, which `bench`, `check` and `info` share.

use super::console::note;
use crate::{Architecture, Device, Error, Result, catalog::is_built_for};
use std::{fmt, str::FromStr};

/// Where to run the kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The first GPU if there is one, else the simulator.
    #[default]
    Auto,
    /// The GPU that the driver gives this number.
    Cuda(u32),
    /// The CPU simulator.
    Sim,
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let text = text.trim().to_lowercase();
        let choice = match (text.as_str(), text.split_once(':')) {
            ("auto", _) => Some(Self::Auto),
            ("cuda" | "gpu", _) => Some(Self::Cuda(0)),
            ("sim" | "simulator" | "cpu", _) => Some(Self::Sim),
            (_, Some(("cuda" | "gpu", ordinal))) => ordinal.parse().ok().map(Self::Cuda),
            _ => None,
        };
        choice.ok_or("expected auto, sim, cuda, or cuda:N for the GPU of that number, from 0")
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Cuda(0) => formatter.write_str("cuda"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
            Self::Sim => formatter.write_str("sim"),
        }
    }
}

impl DeviceChoice {
    /// The number of the GPU, if one is opened.
    pub fn ordinal(self) -> u32 {
        match self {
            Self::Cuda(ordinal) => ordinal,
            Self::Auto | Self::Sim => 0,
        }
    }

    /// Opens the device with `architecture`, else with that of `ROWFUSE_ARCH`, else with the newest.
    /// When `Auto` falls back on the simulator, it says why on stderr.
    pub fn open(self, architecture: Option<Architecture>) -> Result<Device> {
        let architecture = match architecture {
            None => Architecture::from_environment()?,
            given => given,
        };
        let gpu = || {
            let device = match architecture {
                Some(architecture) => Device::cuda_with(self.ordinal(), architecture)?,
                None => Device::cuda(self.ordinal())?,
            };
            match device.info().architecture {
                built if is_built_for(built) => Ok(device),
                absent => Err(Error::invalid("device", no_ptx_for(absent))),
            }
        };
        let simulator = || Device::simulator(architecture.unwrap_or(Architecture::Sm90), 0);
        match self {
            Self::Cuda(_) => gpu(),
            Self::Sim => Ok(simulator()),
            Self::Auto => match gpu() {
                Err(error @ Error::NoDevice { .. }) => {
                    note(&format!("note: {error}; using the CPU simulator"));
                    Ok(simulator())
                }
                opened => opened,
            },
        }
    }
}

/// Why a debug build may have nothing for a GPU, and what to do.
pub fn no_ptx_for(architecture: Architecture) -> String {
    format!("this build has no PTX for {architecture}: build with --release, or ROWFUSE_PTX=all")
}
