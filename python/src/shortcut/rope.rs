//! The shortcut of `rope`.

use super::{goes_with, is_float, needs_gradient, plain};
use crate::{
    layout::{self, Dimension},
    operation::Operation,
    torch::{self, Allocator, Tensor},
};
use pyo3::prelude::*;
use rowfuse::DType;

/// The two results, and rstd if autograd needs it.
type Outputs<'py> = (Tensor<'py>, Tensor<'py>, Option<Tensor<'py>>);

/// `inputs` are q, k, cos, sin and the two weights. It also says whether autograd must record the call.
#[pyfunction]
pub fn rope_shortcut<'py>(
    operation: &Operation,
    inputs: [Bound<'py, PyAny>; 6],
) -> PyResult<Option<(Outputs<'py>, bool)>> {
    if torch::is_watched(inputs[0].py())? {
        return Ok(None);
    }
    let mut tensors = [const { None }; 6];
    for (tensor, object) in tensors.iter_mut().zip(&inputs) {
        *tensor = plain(object)?;
        if tensor.is_none() && !object.is_none() {
            return Ok(None);
        }
    }
    let [Some(q), Some(k), Some(cos), Some(sin), q_weight, k_weight] = tensors else {
        return Ok(None);
    };
    if !fit(&q, &k, [&cos, &sin], [&q_weight, &k_weight]).unwrap_or(false)
        || cos.requires_grad()?
        || sin.requires_grad()?
    {
        return Ok(None);
    }
    let others = [Some(k.clone()), q_weight.clone(), k_weight.clone()];
    let training = needs_gradient(&q, &others)?;

    let (q, k) = (q.transposed(1, 2), k.transposed(1, 2));
    let allocator = Allocator::beside(&q)?;
    let new_heads = |like: &Tensor| {
        let mut dimensions = layout::dense(&like.memory.dimensions);
        dimensions.swap(1, 2);
        allocator.strided(&dimensions, like.dtype("q")?)
    };
    let (q_out, k_out) = (new_heads(&q)?, new_heads(&k)?);
    let mut of_each_head = q.memory.dimensions[..3].to_vec();
    of_each_head[2].0 += k.memory.dimensions[2].0;
    let rstd = (training && q_weight.is_some())
        .then(|| allocator.empty(&of_each_head, DType::F32))
        .transpose()?;

    let named = [
        ("q", Some(q)),
        ("q_out", Some(q_out.clone().transposed(1, 2))),
        ("k", Some(k)),
        ("k_out", Some(k_out.clone().transposed(1, 2))),
        ("cos", Some(cos)),
        ("sin", Some(sin)),
        ("q_weight", q_weight),
        ("k_weight", k_weight),
        ("rstd", rstd.clone()),
    ];
    let mut given = Vec::with_capacity(named.len());
    for (name, tensor) in named {
        if let Some(tensor) = tensor {
            given.push((operation.index_of(name)?, tensor));
        }
    }
    operation.launch(1, &given)?;
    Ok(Some(((q_out, k_out, rstd), training)))
}

/// Whether one launch takes all these as they are.
fn fit(
    q: &Tensor,
    k: &Tensor,
    [cos, sin]: [&Tensor; 2],
    weights: [&Option<Tensor>; 2],
) -> Option<bool> {
    let [batches, heads, tokens, size] = sizes(q)?;
    let [k_batches, k_heads, k_tokens, k_size] = sizes(k)?;
    let [table_batches, table_tokens, width] = sizes(cos)?;
    let (q, k) = (&q.memory, &k.memory);
    let are_alike = |pair: [&Tensor; 2], shape: &[Dimension]| {
        pair[0].memory.dtype == pair[1].memory.dtype
            && pair.iter().all(|it| goes_with(&it.memory, q, shape))
    };
    let weights_fit = match weights {
        [Some(one), Some(other)] => are_alike([one, other], &q.dimensions[3..]),
        [one, other] => one.is_none() && other.is_none(),
    };
    Some(
        is_float(q.dtype?)
            && (k.place, k.dtype) == (q.place, q.dtype)
            && (k_batches, k_tokens, k_size) == (batches, tokens, size)
            && ![batches, heads, k_heads, tokens, width].contains(&0)
            && [1, batches].contains(&table_batches)
            && table_tokens == tokens
            && width <= size
            && width.is_multiple_of(2)
            && are_alike([cos, sin], &cos.memory.dimensions)
            && weights_fit,
    )
}

fn sizes<const RANK: usize>(tensor: &Tensor) -> Option<[usize; RANK]> {
    let dimensions: [Dimension; RANK] = tensor.memory.dimensions[..].try_into().ok()?;
    Some(dimensions.map(|(size, _)| size))
}
