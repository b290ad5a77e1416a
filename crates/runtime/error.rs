//! What can go wrong.

use crate::DType;

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. After an error that names an `argument`, nothing was launched and the outputs
/// are untouched.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// An operand has the wrong number of rows, columns or elements.
    #[error("`{argument}` has shape {found}, but must have {expected}")]
    Shape {
        argument: &'static str,
        expected: String,
        found: String,
    },
    /// An operand has an element type that its role does not allow.
    #[error("`{argument}` has dtype {found}, but must have {expected}")]
    DType {
        argument: &'static str,
        expected: String,
        found: DType,
    },
    /// An operand with elements has the address 0.
    #[error("`{argument}` is a null pointer")]
    Null { argument: &'static str },
    /// An address is not a multiple of the size of an element.
    #[error("`{argument}` must be aligned to {alignment} bytes")]
    Misaligned {
        argument: &'static str,
        alignment: usize,
    },
    /// An output shares memory with another operand, or with itself, other than in place.
    #[error("`{argument}` overlaps `{other}`")]
    Overlap {
        argument: &'static str,
        other: &'static str,
    },
    /// One argument calls for another that is absent.
    #[error("`{argument}` is missing: {reason}")]
    Missing {
        argument: &'static str,
        reason: &'static str,
    },
    /// A value is outside its range, past a limit, or at odds with another argument.
    #[error("`{argument}` is invalid: {reason}")]
    Invalid {
        argument: &'static str,
        reason: String,
    },
    /// The workspace is absent or too short.
    #[error("`workspace` has {found} bytes, but needs {needed}")]
    Workspace { needed: usize, found: usize },
    /// There is no driver or no GPU, or one of them is too old.
    #[error("no usable CUDA device: {reason}")]
    NoDevice { reason: String },
    /// An allocation failed. The device stays usable.
    #[error("the device has no room for {bytes} bytes")]
    OutOfMemory { bytes: usize },
    /// The driver refused a call. `code` is its `CUresult`.
    #[error("the CUDA driver could not {action}: {message} (code {code})")]
    Driver {
        action: &'static str,
        code: u32,
        message: String,
    },
    /// The simulator caught a kernel at a fault.
    #[error("the simulator stopped {entry}: {fault}")]
    Simulator { entry: &'static str, fault: String },
}

impl Error {
    /// Whether a launch was refused for the size of its clusters, as on a stream of a green context.
    pub fn is_cluster_too_large(&self) -> bool {
        matches!(
            self,
            Self::Driver {
                code: crate::backend::driver::INVALID_CLUSTER_SIZE,
                ..
            }
        )
    }

    /// The name of the argument at fault, if an argument is.
    pub fn argument(&self) -> Option<&'static str> {
        match self {
            Self::Shape { argument, .. }
            | Self::DType { argument, .. }
            | Self::Null { argument }
            | Self::Misaligned { argument, .. }
            | Self::Overlap { argument, .. }
            | Self::Missing { argument, .. }
            | Self::Invalid { argument, .. } => Some(argument),
            Self::Workspace { .. } => Some("workspace"),
            _ => None,
        }
    }

    /// An [`Error::Invalid`].
    #[cold]
    pub fn invalid(argument: &'static str, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self::Invalid { argument, reason }
    }
}
