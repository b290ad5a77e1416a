//! Cross-entropy's kinds of cell, and the steps that an eager framework takes for it.

use super::{BACKWARD, Defining, FORWARD};
use crate::{
    DType, Result,
    raw::{CrossEntropy, Matrix},
    spec::{
        Call, Case,
        benchmark::{Benchmark, Calls, Setting},
        tables::{as_column, as_row, flat},
        unfused::{Steps, Unfused},
    },
};
use tool_kernels::bench::unfused::{Fold, Formula::*};

const FAMILY: &[&str] = &["cross_entropy", "crossentropy", "ce"];

pub static ALL: &[Benchmark] = &[
    Benchmark {
        baseline: Some(&UNFUSED),
        ..with_gradient("ce", |setting| in_place(mean(setting)))
    },
    with_gradient("ce_softcap", |setting| {
        in_place(mean(setting).defining(|loss| loss.softcap = Some(30.0)))
    }),
    with_gradient("ce_smoothed", |setting| {
        in_place(mean(setting).defining(|loss| (loss.label_smoothing, loss.z_loss) = (0.1, 1e-4)))
    }),
    Benchmark::forward("ce_fwd", FAMILY, |setting| checked(mean(setting))),
    Benchmark::backward("ce_bwd", FAMILY, |setting| Calls {
        setup: Some(FORWARD.row_by_row(mean(setting)).with(&["lse"])),
        ..Calls::of(Case::usual(
            BACKWARD,
            setting.dtype,
            setting.rows,
            setting.columns,
        ))
    }),
];

const fn with_gradient(name: &'static str, calls: fn(&Setting) -> Calls) -> Benchmark {
    Benchmark {
        times_backward: true,
        ..Benchmark::forward(name, FAMILY, calls)
    }
}

static UNFUSED: Unfused = Unfused {
    scratch: |dtype, rows, columns| {
        let (matrix, vector) = (
            Matrix::new(0, dtype, rows, columns),
            Matrix::new(0, DType::F32, 1, rows),
        );
        vec![matrix, matrix, vector, vector, vector]
    },
    queue: unfused,
    // It rounds log-probabilities of up to 32 in magnitude, which changes a probability by up to 8 units.
    slack: 16.0,
};

fn mean(setting: &Setting) -> Case {
    Case::new(FORWARD, setting.dtype, setting.rows, setting.columns)
}

/// The losses of the rows come first, to check the mean against.
fn checked(mean: Case) -> Calls {
    Calls {
        setup: Some(FORWARD.row_by_row(mean.clone())),
        ..Calls::of(mean)
    }
}

fn in_place(mean: Case) -> Calls {
    Calls {
        timed: vec![mean.clone().in_place("gradient", "logits")],
        ..checked(mean)
    }
}

/// A log-softmax and a negative log-likelihood, then the gradient of each.
fn unfused(steps: &Steps, calls: &[Call], scratch: &[Matrix]) -> Result<()> {
    let call: &CrossEntropy = calls[0].as_concrete();
    let gradient = call.gradient.expect("the benchmark has one");
    let [log_probabilities, upstream] = [0, 1].map(|index| scratch[index]);
    let [largest, total, losses] = [2, 3, 4].map(|index| flat(scratch[index]));
    steps.reduce_rows(largest, Fold::Max, call.logits, None, 1.0)?;
    steps.reduce_rows(total, Fold::SumOfExp, call.logits, Some(largest), 1.0)?;
    let inputs = [call.logits, as_column(largest), as_column(total)];
    steps.map(log_probabilities, LogSoftmax, &inputs, 0.0)?;

    // With no input, this fills with zeros.
    steps.map(upstream, Convert, &[], 0.0)?;
    steps.likelihood(losses, upstream, log_probabilities, call.targets)?;
    steps.reduce_rows(
        call.loss,
        Fold::Sum,
        as_row(losses),
        None,
        1.0 / losses.len as f32,
    )?;

    steps.reduce_rows(total, Fold::Sum, upstream, None, 1.0)?;
    let inputs = [upstream, log_probabilities, as_column(total)];
    steps.map(gradient, LogSoftmaxGradient, &inputs, 0.0)
}
