//! Why a cell has no figure.

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The cell is too large, which is no fault of the kernels.
    #[error("not run: {0}")]
    NotRun(String),
    #[error("wrong result: {0}")]
    Wrong(String),
    /// A launch was refused, or a kernel stopped at a fault.
    #[error("failed: {0}")]
    Fault(String),
}

impl Failure {
    /// Says where it happened.
    pub fn within(mut self, place: &str) -> Self {
        let (Self::NotRun(reason) | Self::Wrong(reason) | Self::Fault(reason)) = &mut self;
        *reason = format!("{place}: {reason}");
        self
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::OutOfMemory { .. } => Self::NotRun(error.to_string()),
            _ => Self::Fault(error.to_string()),
        }
    }
}
