//! Lists an operation's operands, so that they can be moved to scratch memory.
//!
//! Each list takes its struct apart without `..`. A new operand then fails to compile here, rather
//! than let the tuner write to the caller's memory.

use crate::{
    LaunchOptions, Plan,
    raw::{
        Array, CrossEntropy, CrossEntropyBackward, Matrix, NormBackward, NormForward, Operation,
    },
};

/// An [`Operation`] that a [`Tuner`](super::Tuner) can time. All of them are.
pub trait Tunable: Operation + Operands + Copy {}

impl<T: Operation + Operands + Copy> Tunable for T {}

pub trait Operands {
    fn parts(&mut self) -> Parts<'_>;
}

pub struct Parts<'a> {
    pub matrices: Vec<&'a mut Matrix>,
    /// Those whose values do not decide what memory is touched.
    pub arrays: Vec<&'a mut Array>,
    pub indices: Option<Indices<'a>>,
    pub workspace: Option<&'a mut Option<Array>>,
    pub options: &'a mut LaunchOptions,
}

/// An array whose values must be below `limit`, and not `ignored`, for a row to do its full work.
pub struct Indices<'a> {
    pub array: &'a mut Array,
    pub limit: usize,
    pub ignored: Option<i64>,
}

pub fn with_plan<T: Tunable>(operation: &T, plan: Option<Plan>) -> T {
    let mut changed = *operation;
    changed.parts().options.plan = plan;
    changed
}

fn present<'a, T>(
    required: impl IntoIterator<Item = &'a mut T>,
    optional: impl IntoIterator<Item = &'a mut Option<T>>,
) -> Vec<&'a mut T> {
    let optional = optional.into_iter().flatten();
    required.into_iter().chain(optional).collect()
}

impl Operands for NormForward {
    fn parts(&mut self) -> Parts<'_> {
        #[rustfmt::skip]
        let Self {
            x, y, residual, sum, transposed, row_indices, options,
            weight, bias, mean, rstd, scale, scale_inv, row_scale_inv, amax,
            norm: _, eps: _, weight_offset: _, rounding: _,
        } = self;
        let indices = row_indices.as_mut().map(|array| Indices {
            array,
            limit: x.total_rows(),
            ignored: None,
        });
        let of_fp8 = [scale, scale_inv, row_scale_inv, amax];
        Parts {
            matrices: present([x, y], [residual, sum, transposed]),
            arrays: present([], [weight, bias, mean, rstd].into_iter().chain(of_fp8)),
            indices,
            workspace: None,
            options,
        }
    }
}

impl Operands for NormBackward {
    fn parts(&mut self) -> Parts<'_> {
        #[rustfmt::skip]
        let Self {
            x, dy, dx, dsum, rstd, mean, weight, dweight, dbias, workspace, options,
            norm: _, weight_offset: _, rounding: _,
        } = self;
        Parts {
            matrices: present([x, dy, dx], [dsum]),
            arrays: present([rstd], [mean, weight, dweight, dbias]),
            indices: None,
            workspace: Some(workspace),
            options,
        }
    }
}

impl Operands for CrossEntropy {
    fn parts(&mut self) -> Parts<'_> {
        #[rustfmt::skip]
        let Self {
            logits, gradient, targets, loss, class_weights, lse, upstream, bad_target,
            loss_options, workspace, options,
        } = self;
        Parts {
            indices: Some(Indices {
                array: targets,
                limit: logits.columns,
                ignored: Some(loss_options.ignore_index),
            }),
            matrices: present([logits], [gradient]),
            arrays: present([loss], [class_weights, lse, upstream, bad_target]),
            workspace: Some(workspace),
            options,
        }
    }
}

impl Operands for CrossEntropyBackward {
    fn parts(&mut self) -> Parts<'_> {
        #[rustfmt::skip]
        let Self {
            logits, gradient, targets, lse, class_weights, upstream, loss_options, workspace, options,
            holds_unit_gradient: _,
        } = self;
        Parts {
            indices: Some(Indices {
                array: targets,
                limit: logits.columns,
                ignored: Some(loss_options.ignore_index),
            }),
            matrices: present([logits, gradient], []),
            arrays: present([lse], [class_weights, upstream]),
            workspace: Some(workspace),
            options,
        }
    }
}
