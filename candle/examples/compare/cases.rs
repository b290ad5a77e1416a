//! Every operation, beside a form of candle's that has a gradient.

use Input::{Classes, Constant, ConstantF32, Trained, TrainedF32};
use candle_core::{D::Minus1, DType, Module, Result, Tensor};
use candle_nn::{Activation, loss, ops, rotary_emb};
use rowfuse_candle as ours;

pub type Function = fn(&[Tensor]) -> Result<Tensor>;

pub struct Case {
    pub name: String,
    pub inputs: Vec<(Input, Vec<usize>)>,
    pub ours: Function,
    pub candle: Function,
}

/// Unless it says otherwise, an input has the dtype under test.
#[derive(Clone, Copy)]
pub enum Input {
    Trained,
    TrainedF32,
    Constant,
    ConstantF32,
    Classes(usize, DType),
}

const EPS: f32 = 0.25;

/// The cases with rows of `n`, which is even.
pub fn all(n: usize) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |name: &str, inputs: &[(Input, &[usize])], ours, candle| {
        cases.push(Case {
            name: format!("{name} of {n}"),
            inputs: inputs
                .iter()
                .map(|(input, dims)| (*input, dims.to_vec()))
                .collect(),
            ours,
            candle,
        });
    };
    let (rows, row) = (&[2, 3, n][..], &[n][..]);

    add(
        "rms_norm",
        &[(Trained, rows), (Trained, row)],
        |t| ours::ops::rms_norm(&t[0], &t[1], EPS),
        |t| ops::rms_norm_slow(&t[0], &t[1], EPS),
    );
    add(
        "rms_norm with a frozen f32 weight",
        &[(Trained, &[2, 2, 3, n]), (ConstantF32, row)],
        |t| ours::RmsNorm::new(t[1].clone(), EPS.into()).forward(&t[0]),
        |t| candle_nn::RmsNorm::new(t[1].clone(), EPS.into()).forward_diff(&t[0]),
    );
    add(
        "layer_norm",
        &[(Trained, rows), (Trained, row), (TrainedF32, row)],
        |t| ours::ops::layer_norm(&t[0], &t[1], &t[2], EPS),
        |t| ops::layer_norm_slow(&t[0], &t[1], &t[2], EPS),
    );
    add(
        "layer_norm of a constant with no bias",
        &[(Constant, rows), (TrainedF32, row)],
        |t| ours::LayerNorm::new_no_bias(t[1].clone(), EPS.into()).forward(&t[0]),
        |t| candle_nn::LayerNorm::new_no_bias(t[1].clone(), EPS.into()).forward(&t[0]),
    );

    add(
        "cross_entropy",
        &[(Trained, &[5, n]), (Classes(n, DType::U32), &[5])],
        |t| ours::loss::cross_entropy(&t[0], &t[1]),
        |t| loss::cross_entropy(&t[0].contiguous()?, &t[1].contiguous()?),
    );
    add(
        "cross_entropy of each row",
        &[(Trained, rows), (Classes(n, DType::I64), &[2, 3])],
        |t| {
            let mut options = ours::loss::LossOptions::default();
            options.reduction = ours::loss::Reduction::None;
            ours::loss::cross_entropy_with(&t[0], &t[1], options)
        },
        |t| {
            let targets = t[1].unsqueeze(Minus1)?.contiguous()?;
            let log_probs = ops::log_softmax(&t[0].contiguous()?, Minus1)?;
            log_probs.gather(&targets, Minus1)?.squeeze(Minus1)?.neg()
        },
    );

    let gated = [(Trained, rows), (Trained, rows)];
    add(
        "glu with SiLU",
        &gated,
        |t| ours::ops::glu(&t[0], &t[1], Activation::Silu),
        |t| t[0].silu()? * &t[1],
    );
    add(
        "glu with GELU",
        &gated,
        |t| ours::ops::glu(&t[0], &t[1], Activation::Gelu),
        |t| Activation::Gelu.forward(&t[0])? * &t[1],
    );
    add(
        "glu with tanh GELU and a constant",
        &[(Trained, rows), (Constant, rows)],
        |t| ours::ops::glu(&t[0], &t[1], Activation::GeluPytorchTanh),
        |t| Activation::GeluPytorchTanh.forward(&t[0])? * &t[1],
    );
    add(
        "swiglu",
        &[(Trained, rows)],
        |t| ours::ops::swiglu(&t[0]),
        |t| ops::swiglu(&t[0]),
    );

    // The tables are longer than the sequences.
    let (heads, table, tables) = (&[2, 2, 3, n][..], &[4, n / 2][..], &[2, 4, n / 2][..]);
    add(
        "rope",
        &[(Trained, heads), (Constant, table), (Constant, table)],
        |t| ours::rotary_emb::rope(&t[0], &t[1], &t[2]),
        |t| rotary_emb::rope_slow(&t[0], &t[1], &t[2]),
    );
    add(
        "rope_i with f32 tables",
        &[(Trained, heads), (ConstantF32, table), (ConstantF32, table)],
        |t| ours::rotary_emb::rope_i(&t[0], &t[1], &t[2]),
        |t| rotary_emb::rope_i_slow(&t[0], &t[1], &t[2]),
    );
    add(
        "rope_thd with tables for each sequence",
        &[(Trained, heads), (Constant, tables), (Constant, tables)],
        |t| ours::rotary_emb::rope_thd(&t[0], &t[1], &t[2]),
        |t| {
            let rotate = |at| {
                let x = t[0].narrow(0, at, 1)?.transpose(1, 2)?;
                rotary_emb::rope_slow(&x, &t[1].get(at)?, &t[2].get(at)?)?.transpose(1, 2)
            };
            Tensor::cat(&[rotate(0)?, rotate(1)?], 0)
        },
    );
    cases
}
