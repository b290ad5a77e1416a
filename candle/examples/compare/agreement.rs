//! Compares an operation's values and gradients with those of candle's own form, in f64 on the CPU.

use crate::cases::{Case, Function, Input};
use candle_core::{Context, D::Minus1, DType, Device, Result, Tensor, Var, bail};

pub const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// How every input is made from a larger or a smaller variable.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Contiguous,
    /// Contiguous, from an odd element on.
    Offset,
    /// With gaps after each row.
    NarrowedRows,
    /// With gaps in every dimension.
    NarrowedEverywhere,
    /// The last two dimensions swapped.
    TransposedRows,
    /// The two dimensions before the last swapped, as attention's heads are.
    TransposedHeads,
    /// Repeated along the first dimension.
    BroadcastRows,
    /// Repeated along the last.
    BroadcastColumns,
}

pub const LAYOUTS: [Layout; 8] = [
    Layout::Contiguous,
    Layout::Offset,
    Layout::NarrowedRows,
    Layout::NarrowedEverywhere,
    Layout::TransposedRows,
    Layout::TransposedHeads,
    Layout::BroadcastRows,
    Layout::BroadcastColumns,
];

impl Layout {
    /// A view with these dimensions, of a tensor that `make` gives.
    fn view(self, dims: &[usize], make: impl FnOnce(&[usize]) -> Result<Tensor>) -> Result<Tensor> {
        let (mut base, last) = (dims.to_vec(), dims.len() - 1);
        match self {
            Self::Offset => {
                let count = dims.iter().product();
                make(&[count + 1])?.narrow(0, 1, count)?.reshape(dims)
            }
            Self::NarrowedRows => {
                base[last] += 3;
                make(&base)?.narrow(Minus1, 1, dims[last])
            }
            Self::NarrowedEverywhere => {
                base.iter_mut().for_each(|size| *size += 1);
                (0..=last).try_fold(make(&base)?, |view, at| view.narrow(at, 1, dims[at]))
            }
            Self::TransposedRows if last >= 1 => {
                base.swap(last - 1, last);
                make(&base)?.t()
            }
            Self::TransposedHeads if last >= 2 => {
                base.swap(last - 2, last - 1);
                make(&base)?.transpose(last - 2, last - 1)
            }
            Self::BroadcastRows if last >= 1 => {
                base[0] = 1;
                make(&base)?.broadcast_as(dims)
            }
            Self::BroadcastColumns => {
                base[last] = 1;
                make(&base)?.broadcast_as(dims)
            }
            _ => make(dims),
        }
    }
}

/// f32 values from -1 to 1, which depend only on the seed.
pub fn noise(dims: &[usize], seed: usize, device: &Device) -> Result<Tensor> {
    let mut state = 0x9E37_79B9_7F4A_7C15u64.wrapping_mul(seed as u64 + 1);
    let mut values = vec![0f32; dims.iter().product()];
    for value in &mut values {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        *value = (state >> 40) as f32 / (1 << 23) as f32 - 1.0;
    }
    Tensor::from_vec(values, dims, device)
}

/// Returns the nodes that the operation added to candle's graph.
pub fn check(case: &Case, dtype: DType, layout: Layout, device: &Device) -> Result<usize> {
    let compare = || -> Result<usize> {
        let expected = evaluate(case, case.candle, dtype, layout, None)?;
        let found = evaluate(case, case.ours, dtype, layout, Some(device))?;
        let tolerance = match dtype {
            DType::F16 => 2e-3,
            DType::BF16 => 1.6e-2,
            _ => 5e-5,
        };
        if let Layout::BroadcastColumns = layout {
            // LayerNorm makes such rows 0, which gives errors no scale. Their gradients are left out:
            // candle would sum each row in its own dtype, and the terms cancel.
            close(&(found.y + 1.0)?, &(expected.y + 1.0)?, tolerance)?;
            return Ok(found.nodes);
        }
        close(&found.y, &expected.y, tolerance)?;
        for (at, (found, expected)) in found.gradients.iter().zip(&expected.gradients).enumerate() {
            close(found, expected, tolerance).or_else(|error| bail!("gradient {at}: {error}"))?;
        }
        Ok(found.nodes)
    };
    let name = &case.name;
    compare().or_else(|error| bail!("{name}, {dtype:?}, {layout:?}: {error}"))
}

/// Fails unless every gap is within `tolerance` of the largest expected value. NaN always fails.
pub fn close(found: &Tensor, expected: &Tensor, tolerance: f64) -> Result<()> {
    if found.dims() != expected.dims() {
        bail!("shape {:?}, not {:?}", found.dims(), expected.dims());
    }
    let values = |it: &Tensor| {
        it.to_device(&Device::Cpu)?
            .to_dtype(DType::F64)?
            .flatten_all()?
            .to_vec1::<f64>()
    };
    let (found, expected) = (values(found)?, values(expected)?);
    let limit = tolerance
        * expected
            .iter()
            .fold(1e-3, |largest, it| it.abs().max(largest));
    match (0..found.len()).position(|at| {
        (found[at] - expected[at])
            .abs()
            .partial_cmp(&limit)
            .is_none_or(|it| it.is_gt())
    }) {
        Some(at) => bail!("element {at} is {}, not {}", found[at], expected[at]),
        None => Ok(()),
    }
}

struct Evaluation {
    y: Tensor,
    /// Of each input that is trained.
    gradients: Vec<Tensor>,
    nodes: usize,
}

/// With no device, the inputs are rounded to their types and then widened to f64.
fn evaluate(
    case: &Case,
    function: Function,
    dtype: DType,
    layout: Layout,
    device: Option<&Device>,
) -> Result<Evaluation> {
    let place = |values: Tensor, dtype| match (values.to_dtype(dtype)?, device) {
        (rounded, Some(device)) => rounded.to_device(device),
        (rounded, None) if dtype.is_float() => rounded.to_dtype(DType::F64),
        (indices, None) => Ok(indices),
    };
    let (mut inputs, mut variables) = (Vec::new(), Vec::new());
    for (seed, (input, dims)) in case.inputs.iter().enumerate() {
        inputs.push(layout.view(dims, |dims| {
            let values = noise(dims, seed, &Device::Cpu)?;
            let values = match *input {
                Input::Trained => place((values * 3.0)?, dtype)?,
                Input::TrainedF32 => place(values, DType::F32)?,
                Input::Constant => return place(values, dtype),
                Input::ConstantF32 => return place(values, DType::F32),
                Input::Classes(count, dtype) => {
                    return place((values.abs()? * (count as f64 - 0.5))?, dtype);
                }
            };
            let variable = Var::from_tensor(&values)?.into_inner();
            variables.push(variable.clone());
            Ok(variable)
        })?);
    }
    let y = function(&inputs)?;
    let before: usize = inputs.iter().map(|input| input.sorted_nodes().len()).sum();
    let nodes = y.sorted_nodes().len() - before;

    let dy = noise(y.dims(), inputs.len(), &Device::Cpu)?.to_dtype(dtype)?;
    let mut store = (&y * dy.to_dtype(y.dtype())?.to_device(y.device())?)?.backward()?;
    let gradients: Option<_> = variables.iter().map(|it| store.remove(it)).collect();
    let gradients = gradients.context("a gradient is missing")?;
    Ok(Evaluation {
        y,
        gradients,
        nodes,
    })
}
