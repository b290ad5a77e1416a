//! The width of the references' tolerances.

use rowfuse::{
    DType::*,
    reference::{Approx, Mismatch, compare, encode, round},
};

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
    assert_eq!([E4M3, E5M2].map(|fp8| round(fp8, 1e30)), [448.0, 57344.0]);
}
