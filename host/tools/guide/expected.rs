//! Inputs for the guide's kernels, and what a row should become, in f64.

use super::EPS;
use crate::{
    DType, Norm,
    ops::norm::spec::NormDefinition,
    spec::reference::{Approx, Sum, round},
};
use rand::{Rng, SeedableRng, rngs::SmallRng};

/// `len` values from -4 to 4 that `dtype` holds exactly.
pub fn random_values(dtype: DType, len: usize, seed: u64) -> Vec<f64> {
    let mut random = SmallRng::seed_from_u64(seed);
    let draw = |_| round(dtype, random.random_range(-4.0..4.0));
    (0..len).map(draw).collect()
}

/// The RMSNorm of a row.
pub fn rms_norm(x: &[f64], weight: &[f64]) -> Vec<Approx> {
    let definition = NormDefinition {
        weight: Some(weight),
        ..NormDefinition::new(Norm::Rms, DType::Bf16, EPS)
    };
    definition.forward(x).y
}

/// The softmax of a row.
pub fn softmax(x: &[f64]) -> Vec<Approx> {
    let max = x.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let exponential = |&value: &f64| {
        // An exponential turns the absolute error of its argument into a relative one. From 1000
        // on, the result is 0.
        let distance = (max - value).clamp(0.0, 1000.0);
        Approx::computed((-distance).exp(), 0.0, 2.0 + 2.0 * distance)
    };
    let terms: Vec<_> = x.iter().map(exponential).collect();
    let sum = Sum::of(terms.iter().copied());
    terms.iter().map(|&term| term / sum).collect()
}
