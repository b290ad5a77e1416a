//! The verdict on an output.

use super::Approx;
use rowfuse_runtime::DType;

/// How an output differs from the reference.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Mismatch {
    #[error("{found} elements, where {expected} were expected")]
    Length { expected: usize, found: usize },
    /// `wrong` counts the wrong elements. The other fields describe the first.
    #[error("element {index} is {found:e}, not from {low:e} to {high:e} ({wrong} wrong in all)")]
    Value {
        index: usize,
        found: f32,
        low: f32,
        high: f32,
        wrong: usize,
    },
}

/// Checks values that a kernel stored as `dtype`. NaN passes only where NaN is expected.
pub fn compare(dtype: DType, expected: &[Approx], found: &[f64]) -> Result<(), Mismatch> {
    if expected.len() != found.len() {
        let (expected, found) = (expected.len(), found.len());
        return Err(Mismatch::Length { expected, found });
    }
    let mut wrong = (0..found.len()).filter(|&at| !admits(dtype, expected[at], found[at]));
    let Some(index) = wrong.next() else {
        return Ok(());
    };
    let (low, high) = expected[index].stored_range(dtype);
    Err(Mismatch::Value {
        index,
        found: found[index] as f32,
        low: low as f32,
        high: high as f32,
        wrong: 1 + wrong.count(),
    })
}

/// Rounding keeps order, so the rounded ends of the range bound what can be stored.
fn admits(dtype: DType, expected: Approx, found: f64) -> bool {
    if expected.value.is_nan() {
        return found.is_nan();
    }
    let (low, high) = expected.stored_range(dtype);
    low <= found && found <= high
}
