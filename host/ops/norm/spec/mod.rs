//! The norms' references, cases and benchmarks.

mod backward;
mod benchmarks;
mod cases;
mod forward;
pub mod fp8;
mod reference;
mod unfused;

pub use reference::NormDefinition;

use super::{
    raw::{NormBackward, NormForward},
    settings::{Norm, Rounding},
};
use crate::spec::{Case, Dice, Kind, Routes};

pub static KINDS: &[Kind] = &[
    &forward::Forward(Norm::Rms),
    &forward::Forward(Norm::Layer),
    &backward::Backward(Norm::Rms),
    &backward::Backward(Norm::Layer),
];

pub const EPS: f32 = 1e-5;

fn forward(norm: Norm) -> Kind {
    KINDS[norm as usize]
}

fn backward(norm: Norm) -> Kind {
    KINDS[2 + norm as usize]
}

/// Sets what a forward and a backward share.
fn weighting(case: Case, offset: f32, rounding: Rounding) -> Case {
    match case.kind.routes() {
        Routes::Summing => case
            .setting(|it: &mut NormBackward| (it.weight_offset, it.rounding) = (offset, rounding)),
        _ => case
            .setting(|it: &mut NormForward| (it.weight_offset, it.rounding) = (offset, rounding)),
    }
}

fn random_weighting(case: Case, dice: &mut Dice) -> Case {
    let rounding = dice.pick(&[Rounding::Single, Rounding::Llama]);
    weighting(case, dice.pick(&[0.0, 0.0, 1.0]), rounding)
}
