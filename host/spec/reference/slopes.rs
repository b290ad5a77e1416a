//! For the tests of a reference: a gradient must be the slope of its function.

use super::Approx;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

pub const COLUMNS: usize = 6;

/// The slope of `function` along each of its arguments.
pub fn slopes(at: &[f64], function: impl Fn(&[f64]) -> f64) -> Vec<f64> {
    const STEP: f64 = 1.0 / 8192.0;
    let moved = |index: usize, step| {
        let mut point = at.to_vec();
        point[index] += step;
        function(&point)
    };
    let slope = |index| (moved(index, STEP) - moved(index, -STEP)) / (2.0 * STEP);
    (0..at.len()).map(slope).collect()
}

pub fn agree(formula: &[Approx], differences: &[f64]) -> bool {
    let near = |(formula, difference): (&Approx, &f64)| (formula.value - difference).abs() < 1e-5;
    formula.len() == differences.len() && formula.iter().zip(differences).all(near)
}

/// Values that stay exact in f32 after a step of `slopes`.
pub fn row() -> impl Strategy<Value = Vec<f64>> {
    vec((-64..64).prop_map(|n| f64::from(n) / 32.0), COLUMNS)
}

/// The same cases on every run, with no file of past failures.
pub fn config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::with_cases(200)
    }
}
