//! Where kernels run: on a GPU through cust, or on the simulator.

pub mod cuda;
pub mod driver;
mod module;
#[cfg(feature = "sim")]
pub mod sim;

use crate::Result;

pub enum Backend {
    Cuda(cuda::Gpu),
    #[cfg(feature = "sim")]
    Sim(Box<sim::SimulatedGpu>),
}

/// Evaluates the same expression on whichever back end this is.
macro_rules! dispatch {
    ($backend:expr, $gpu:ident => $call:expr) => {
        match $backend {
            $crate::backend::Backend::Cuda($gpu) => $call,
            #[cfg(feature = "sim")]
            $crate::backend::Backend::Sim($gpu) => $call,
        }
    };
}

pub(crate) use dispatch;

impl Backend {
    /// The GPU, for what the simulator has no stand-in: events and graphs.
    pub fn gpu(&self) -> Result<&cuda::Gpu> {
        match self {
            Self::Cuda(gpu) => Ok(gpu),
            #[cfg(feature = "sim")]
            Self::Sim(_) => Err(crate::Error::NoDevice {
                reason: "this needs a GPU, and the device is the simulator".into(),
            }),
        }
    }
}
