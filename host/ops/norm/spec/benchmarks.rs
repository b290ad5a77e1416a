//! The norms' kinds of cell.

use super::{backward, forward, fp8::Quantizing, unfused::UNFUSED, weighting};
use crate::{
    DType::{E4M3, F32},
    Norm::{self, *},
    Rounding, Schedule,
    raw::NormForward,
    spec::{
        Case,
        benchmark::{Benchmark, Calls, Parameters, Quant, Setting},
    },
};

const RMS_NORM: &[&str] = &["rmsnorm", "rms_norm", "rms"];
const LAYER_NORM: &[&str] = &["layernorm", "layer_norm", "ln"];

pub static OF_RMS_NORM: &[Benchmark] = &[
    plain("fwd", None),
    Benchmark::backward("bwd", RMS_NORM, |setting| backward_alone(Rms, setting)),
    Benchmark {
        times_backward: true,
        baseline: Some(&UNFUSED),
        ..Benchmark::forward("fwd_bwd", RMS_NORM, |setting| Calls {
            setup: None,
            timed: both(Rms, setting).into(),
        })
    },
    Benchmark::forward("add_fwd", RMS_NORM, |setting| {
        Calls::of(forward_call(Rms, setting, false).with(&["residual", "sum"]))
    }),
    plain("fwd_tiled", Some(Schedule::Tiled)),
    plain("fwd_gather", Some(Schedule::Gather)),
    plain("fwd_persistent", Some(Schedule::Persistent)),
];

pub static OF_LAYER_NORM: &[Benchmark] = &[
    Benchmark::forward("ln_fwd", LAYER_NORM, |setting| {
        forward_alone(Layer, setting)
    }),
    Benchmark::backward("ln_bwd", LAYER_NORM, |setting| {
        backward_alone(Layer, setting)
    }),
];

const fn plain(name: &'static str, schedule: Option<Schedule>) -> Benchmark {
    Benchmark {
        schedule,
        flops: Some(|columns| 4 * columns + 2),
        ..Benchmark::forward(name, RMS_NORM, |setting| forward_alone(Rms, setting))
    }
}

fn forward_alone(norm: Norm, setting: &Setting) -> Calls {
    let stores = setting.recipe.stores_statistics || setting.quant != Quant::None;
    Calls::of(forward_call(norm, setting, stores))
}

fn backward_alone(norm: Norm, setting: &Setting) -> Calls {
    let [forward, backward] = both(norm, setting);
    Calls {
        setup: Some(forward),
        ..Calls::of(backward)
    }
}

fn both(norm: Norm, setting: &Setting) -> [Case; 2] {
    let case = Case::new(backward(norm), setting.dtype, setting.rows, setting.columns);
    let backward = with_parameters(case, setting, backward(norm).roles().usual);
    [forward_call(norm, setting, true), backward]
}

fn forward_call(norm: Norm, setting: &Setting, stores_statistics: bool) -> Case {
    let (parameters, statistics): (&[_], &[_]) = match norm {
        Rms => (&["weight"], &["rstd"]),
        Layer => (&["weight", "bias"], &["mean", "rstd"]),
    };
    let case = Case::new(forward(norm), setting.dtype, setting.rows, setting.columns)
        .setting(|it: &mut NormForward| it.eps = setting.recipe.eps)
        .with(if stores_statistics { statistics } else { &[] });
    let case = with_parameters(case, setting, parameters);
    match setting.quant {
        Quant::None => case,
        Quant::Fp8Row => case.quantized_by_row(E4M3),
        Quant::Fp8Block => case.quantized_by_block(E4M3),
        Quant::Fp8 => case.quantized(E4M3),
        Quant::Fp8Transposed => case.quantized(E4M3).with(&["transposed"]),
    }
}

fn with_parameters(case: Case, setting: &Setting, roles: &[&'static str]) -> Case {
    let case = match setting.recipe.rounds_before_weight {
        true => weighting(case, 0.0, Rounding::Llama),
        false => case,
    };
    match setting.recipe.parameters {
        Parameters::Absent => case,
        Parameters::LikeX => case.with(roles),
        Parameters::F32 => roles.iter().fold(case, |case, role| case.typed(role, F32)),
    }
}
