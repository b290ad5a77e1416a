//! The reference itself: known values, gradients by differences, and the width of its tolerances.

use crate::properties::fixed;
use proptest::{collection::vec, prelude::*, sample::select};
use rowfuse::{
    DType::*,
    LossOptions, Norm,
    reference::{Approx, LossDefinition, Mismatch, NormDefinition, compare, encode, fp8_max},
};

const COLUMNS: usize = 6;

/// The slope of `function` along each of its arguments.
fn slopes(at: &[f64], function: impl Fn(&[f64]) -> f64) -> Vec<f64> {
    const STEP: f64 = 1.0 / 8192.0;
    let moved = |index: usize, step| {
        let mut point = at.to_vec();
        point[index] += step;
        function(&point)
    };
    let slope = |index| (moved(index, STEP) - moved(index, -STEP)) / (2.0 * STEP);
    (0..at.len()).map(slope).collect()
}

fn agree(formula: &[Approx], differences: &[f64]) -> bool {
    let near = |(formula, difference): (&Approx, &f64)| (formula.value - difference).abs() < 1e-5;
    formula.len() == differences.len() && formula.iter().zip(differences).all(near)
}

/// Values that stay exact in f32 after a step of `slopes`.
fn row() -> impl Strategy<Value = Vec<f64>> {
    vec((-64..64).prop_map(|n| f64::from(n) / 32.0), COLUMNS)
}

proptest! {
    #![proptest_config(fixed(200))]

    #[test]
    fn a_norms_gradients_are_its_slopes(
        norm in select(&[Norm::Rms, Norm::Layer][..]),
        (x, weight, bias, dy) in (row(), row(), row(), row()),
    ) {
        let plain = NormDefinition { weight_offset: 1.0, ..NormDefinition::new(norm, F32, 0.25) };
        let projected = |x: &[f64], weight: &[f64], bias: &[f64]| {
            let y = NormDefinition { weight: Some(weight), bias: Some(bias), ..plain }.forward(x).y;
            y.iter().zip(&dy).map(|(y, dy)| y.value * dy).sum()
        };
        let (mean, rstd) = plain.statistics(&x);
        let weighted = NormDefinition { weight: Some(&weight), ..plain };
        let row = weighted.backward(&x, &dy, mean.value, rstd.value, None);
        prop_assert!(agree(&row.dx, &slopes(&x, |x| projected(x, &weight, &bias))));
        prop_assert!(agree(&row.dweight_terms, &slopes(&weight, |weight| projected(&x, weight, &bias))));
        prop_assert!(agree(&row.dbias_terms, &slopes(&bias, |bias| projected(&x, &weight, bias))));
    }

    #[test]
    fn the_gradient_of_the_loss_is_its_slope(
        (logits, weights) in (row(), proptest::option::of(row())),
        target in 0..COLUMNS as i64,
        (smoothing, z_loss, softcap) in (0.0..1.0_f32, 0.0..0.5_f32, proptest::option::of(0.5..5.0_f32)),
    ) {
        let mut options = LossOptions::default();
        (options.label_smoothing, options.z_loss, options.softcap) = (smoothing, z_loss, softcap);
        let loss = LossDefinition { options, classes: COLUMNS, class_weights: weights.as_deref() };
        let row = |logits: &[f64]| loss.row(logits, target, 3.0, Approx::exact(2.0));
        let differences = slopes(&logits, |logits| 1.5 * row(logits).loss.value);
        prop_assert!(agree(&row(&logits).gradient, &differences));
    }
}

#[test]
fn a_weighted_and_smoothed_mean_is_pytorchs() {
    let mut options = LossOptions::default();
    options.label_smoothing = 0.25;
    let class_weights = Some(&[0.5, 1.0, 2.0][..]);
    let loss = LossDefinition {
        options,
        classes: 3,
        class_weights,
    };
    let (logits, targets) = (
        [[1.0, 2.0, 3.0], [0.0, 0.0, 9.0], [0.5, -1.0, 0.0]],
        [0, -100, 2],
    );
    let denominator = loss.denominator(&targets);
    let rows = [0, 1, 2].map(|row| loss.row(&logits[row], targets[row], 1.0, denominator));
    let mean = loss.reduce(&rows.each_ref().map(|row| row.loss), &targets);
    // From torch.nn.functional.cross_entropy in f64.
    assert!(agree(&mean, &[1.291655]));
    assert!(agree(&rows[0].gradient, &[-0.142659, 0.031928, 0.110731]));
}

#[test]
fn a_16_bit_output_must_be_the_nearest_value() {
    let y = NormDefinition::new(Norm::Rms, Bf16, 0.0)
        .forward(&[1.0, 3.0])
        .y;
    assert_eq!(compare(Bf16, &y, &[0.447265625, 1.34375]), Ok(()));
    for neighbour in [0.4453125, 0.44921875] {
        assert!(compare(Bf16, &y, &[neighbour, 1.34375]).is_err());
    }
}

#[test]
fn an_f32_output_must_have_five_digits() {
    let x: Vec<_> = (1..=4096).map(f64::from).collect();
    let y = NormDefinition::new(Norm::Rms, F32, 0.0).forward(&x).y;
    assert!(y.iter().all(|y| y.error < 3e-6 * y.value));
}

#[test]
fn nan_passes_only_where_it_is_expected() {
    let anything = Approx {
        value: 0.0,
        error: f64::INFINITY,
    };
    for dtype in [F32, F16, Bf16, E4M3, E5M2] {
        assert!(compare(dtype, &[anything], &[f64::NAN]).is_err());
        assert!(compare(dtype, &[Approx::NAN], &[0.0]).is_err());
        assert_eq!(compare(dtype, &[Approx::NAN], &[f64::NAN]), Ok(()));
    }
}

#[test]
fn a_short_output_fails() {
    let short = Mismatch::Length {
        expected: 1,
        found: 0,
    };
    assert_eq!(compare(F32, &[Approx::exact(0.0)], &[]), Err(short));
}

#[test]
fn fp8_saturates_and_keeps_nan() {
    let values = [448.0, 512.0, -2000.0, 1.0, f64::INFINITY, f64::NAN];
    assert_eq!(encode(E4M3, &values), [0x7E, 0x7E, 0xFE, 0x38, 0x7E, 0x7F]);
    assert_eq!([E4M3, E5M2].map(fp8_max), [448.0, 57344.0]);
}
