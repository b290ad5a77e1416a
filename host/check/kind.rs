//! The operations, and the operands that each takes.

use super::operand::{Role, Role::*};
use crate::Norm;
use std::fmt;

/// The operation under test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Forward(Norm),
    Backward(Norm),
    CrossEntropy,
    CrossEntropyBackward,
}

impl Kind {
    pub const ALL: [Self; 6] = [
        Self::Forward(Norm::Rms),
        Self::Forward(Norm::Layer),
        Self::Backward(Norm::Rms),
        Self::Backward(Norm::Layer),
        Self::CrossEntropy,
        Self::CrossEntropyBackward,
    ];

    /// The matrix that is read, and the one that may replace it.
    pub(super) fn input_and_output(self) -> (Role, Role) {
        match self {
            Self::Forward(_) => (X, Y),
            Self::Backward(_) => (Dy, Dx),
            Self::CrossEntropy | Self::CrossEntropyBackward => (Logits, Gradient),
        }
    }

    pub(super) fn required(self) -> &'static [Role] {
        match self {
            Self::Forward(_) => &[X, Y],
            Self::Backward(Norm::Rms) => &[X, Dy, Rstd, Dx, Workspace],
            Self::Backward(Norm::Layer) => &[X, Dy, Mean, Rstd, Dx, Workspace],
            Self::CrossEntropy => &[Logits, Targets, Loss, Workspace],
            Self::CrossEntropyBackward => &[Logits, Targets, Lse, Gradient, Workspace],
        }
    }

    /// What a training step adds to the required operands.
    pub(super) fn usual(self) -> &'static [Role] {
        match self {
            Self::Forward(Norm::Rms) => &[Weight, Rstd],
            Self::Forward(Norm::Layer) => &[Weight, Bias, Mean, Rstd],
            Self::Backward(Norm::Rms) => &[Weight, Dweight],
            Self::Backward(Norm::Layer) => &[Weight, Dweight, Dbias],
            Self::CrossEntropy => &[Gradient],
            Self::CrossEntropyBackward => &[Upstream],
        }
    }

    /// What can be added to the usual operands, apart from FP8 and row indices.
    pub(super) fn unusual(self) -> &'static [Role] {
        match self {
            Self::Forward(_) => &[Bias, Residual, Sum],
            Self::Backward(_) => &[Dsum, Dbias],
            Self::CrossEntropy => &[ClassWeights, Lse, Upstream, BadTarget],
            Self::CrossEntropyBackward => &[ClassWeights],
        }
    }

    /// The operands that may be f32 when the element type is narrower.
    pub(super) fn may_be_f32(self) -> &'static [Role] {
        match self {
            Self::Forward(_) => &[Weight, Bias, Residual, Sum],
            Self::Backward(_) => &[X, Weight, Dsum, Dx, Dweight, Dbias],
            Self::CrossEntropy | Self::CrossEntropyBackward => &[ClassWeights],
        }
    }

    /// Each output that may be the very memory of an input, with that input.
    pub(super) fn may_be_in_place(self) -> &'static [(Role, Role)] {
        match self {
            Self::Forward(_) => &[(Y, X), (Sum, Residual), (Sum, X)],
            Self::Backward(_) => &[(Dx, Dy), (Dx, X), (Dx, Dsum)],
            Self::CrossEntropy | Self::CrossEntropyBackward => &[(Gradient, Logits)],
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Forward(Norm::Rms) => "rms-fwd",
            Self::Forward(Norm::Layer) => "layer-fwd",
            Self::Backward(Norm::Rms) => "rms-bwd",
            Self::Backward(Norm::Layer) => "layer-bwd",
            Self::CrossEntropy => "ce-fwd",
            Self::CrossEntropyBackward => "ce-bwd",
        })
    }
}
