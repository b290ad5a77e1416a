//! Checks that come before the choice of a device, so that every device refuses the same calls.

use candle_core::{DType, Result, Tensor, bail};

/// The length of a row of the tensor that leads an operation.
pub fn row_length(name: &str, tensor: &Tensor) -> Result<usize> {
    let floats = [DType::F32, DType::F16, DType::BF16, DType::F64];
    dtype(name, tensor, &floats)?;
    match tensor.dims().last() {
        Some(&length) => Ok(length),
        None => bail!("`{name}` is a scalar, but must have a dimension"),
    }
}

/// An operand that goes with `leader`, and has its device.
pub fn operand(
    name: &str,
    tensor: &Tensor,
    leader: &Tensor,
    dims: &[usize],
    dtypes: &[DType],
) -> Result<()> {
    if tensor.dims() != dims {
        let found = tensor.dims();
        bail!("`{name}` has shape {found:?}, but must have {dims:?}");
    }
    if !tensor.device().same_device(leader.device()) {
        let (found, expected) = (tensor.device(), leader.device());
        bail!("`{name}` is on {found:?}, but the input is on {expected:?}");
    }
    dtype(name, tensor, dtypes)
}

pub fn not_negative(name: &str, value: f32) -> Result<()> {
    if !(0.0..f32::INFINITY).contains(&value) {
        bail!("`{name}` is {value}, but must be finite and not negative");
    }
    Ok(())
}

fn dtype(name: &str, tensor: &Tensor, allowed: &[DType]) -> Result<()> {
    let found = tensor.dtype();
    if !allowed.contains(&found) {
        let mut allowed = allowed.to_vec();
        allowed.dedup();
        bail!("`{name}` has dtype {found:?}, but must have one of {allowed:?}");
    }
    Ok(())
}
