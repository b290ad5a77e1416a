//! The `--device` flag, which `check` and `bench` share.

use super::console::note;
use crate::{Architecture, Device, Error, Result};

/// Where to run the kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceChoice {
    /// The GPU if there is one, else the simulator
    #[default]
    Auto,
    /// The first GPU
    #[value(alias = "gpu")]
    Cuda,
    /// The CPU simulator
    #[value(alias = "simulator", alias = "cpu")]
    Sim,
}

impl DeviceChoice {
    /// Opens the device with `architecture`, else with that of `ROWFUSE_ARCH`, else with the newest.
    /// When `Auto` falls back on the simulator, it says why on stderr.
    pub fn open(self, architecture: Option<Architecture>) -> Result<Device> {
        let architecture = match architecture {
            None => Architecture::from_environment()?,
            given => given,
        };
        let gpu = || match architecture {
            Some(architecture) => Device::cuda_with(0, architecture),
            None => Device::cuda(0),
        };
        let simulator = || Device::simulator(architecture.unwrap_or(Architecture::Sm90), 0);
        match self {
            Self::Cuda => gpu(),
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
