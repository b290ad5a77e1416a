//! Whether a call can go straight to the kernels. Python would take several times as long to tell.

use crate::{
    dlpack::{Memory, Place},
    layout::{self, Dimension},
    lookup::{Object, attribute},
    torch,
};
use pyo3::{
    intern,
    prelude::*,
    types::{PyList, PyTuple},
};
use rowfuse::DType;

pub const UNRECORDED: u8 = 1;
pub const RECORDED: u8 = 2;

/// 0 unless nothing watches, all are `None` or plain tensors, and the first has elements of a
/// device and type that the kernels take. Otherwise 2 if autograd must record the call, and else 1.
#[pyfunction]
pub fn directness(tensors: &Bound<PyTuple>, simulates: bool) -> PyResult<u8> {
    let tensors: Vec<_> = tensors.iter().collect();
    way(&tensors.iter().collect::<Vec<_>>(), simulates)
}

pub fn way(tensors: &[&Object], simulates: bool) -> PyResult<u8> {
    let [first, ..] = tensors else { return Ok(0) };
    let py = first.py();
    if !torch::is_of_no_subclass(first)? || torch::is_watched(py)? {
        return Ok(0);
    }
    let Memory {
        place,
        dtype,
        dimensions,
        ..
    } = Memory::of(first)?;
    if !(matches!(place, Place::Cuda(_)) || (simulates && place == Place::Cpu))
        || !matches!(dtype, Some(DType::F32 | DType::F16 | DType::Bf16))
        || layout::len(&dimensions) == 0
    {
        return Ok(0);
    }
    let (may_record, mut records) = (torch::is_grad_enabled(py)?, false);
    for tensor in tensors.iter().filter(|it| !it.is_none()) {
        let says = |method| tensor.call_method0(method)?.is_truthy();
        if !torch::is_of_no_subclass(tensor)?
            || says(intern!(py, "is_neg"))?
            || says(intern!(py, "_is_zerotensor"))?
        {
            return Ok(0);
        }
        if may_record && !records {
            records = attribute!(tensor, "requires_grad").is_truthy()?;
        }
    }
    Ok(if records { RECORDED } else { UNRECORDED })
}

/// Of plain tensors: whether `row` has the sizes at the end of `input`,
/// and the others are `None` or have its dtype or f32, and the sizes of a row or of all of it.
pub fn are_companions(
    input: &Object,
    row: &Object,
    of_a_row: &[&Object],
    of_all: &Object,
) -> PyResult<bool> {
    let row = match (row.cast::<PyTuple>(), row.cast::<PyList>()) {
        (Ok(tuple), _) => tuple.clone(),
        (_, Ok(list)) => list.to_tuple(),
        _ => return Ok(false),
    };
    let input = Memory::of(input)?;
    let (_, columns) = layout::split(&input.dimensions, row.len());
    let given = row.iter_borrowed().map(|it| it.extract().ok());
    if row.is_empty() || !given.eq(sizes(columns).map(Some)) {
        return Ok(false);
    }
    for (tensors, shape) in [(of_a_row, columns), (&[of_all], &input.dimensions)] {
        for tensor in tensors.iter().filter(|it| !it.is_none()) {
            let memory = Memory::of(tensor)?;
            if !goes_with(&memory, &input) || !sizes(&memory.dimensions).eq(sizes(shape)) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// The `directness` of `(q, k, cos, sin, q_weight, k_weight)` if one launch of `rope` takes them as
/// they are, and else 0.
#[pyfunction]
pub fn rope_directness(tensors: [Object; 6], simulates: bool) -> PyResult<u8> {
    let way = way(&tensors.each_ref(), simulates)?;
    let has_weights = !tensors[4].is_none();
    if way == 0 || tensors[5].is_none() == has_weights || tensors[..4].iter().any(|it| it.is_none())
    {
        return Ok(0);
    }
    let pair = |at: usize| PyResult::Ok((Memory::of(&tensors[at])?, Memory::of(&tensors[at + 1])?));
    let ((q, k), (cos, sin)) = (pair(0)?, pair(2)?);
    let (Some([batches, _, tokens, size]), Some([_, k_heads, ..]), Some([table_batches, _, width])) =
        (shape(&q), shape::<4>(&k), shape(&cos))
    else {
        return Ok(0);
    };
    let mut fits = k.dtype == q.dtype
        && shape(&k) == Some([batches, k_heads, tokens, size])
        && k_heads > 0
        && [1, batches].contains(&table_batches)
        && (1..=size).contains(&width)
        && width % 2 == 0;
    let mut expect = |one: Memory, other: Memory, expected: &[usize]| {
        let has_shape = |it: &Memory| sizes(&it.dimensions).eq(expected.iter().copied());
        fits &= has_shape(&one) && has_shape(&other);
        fits &= one.dtype == other.dtype && goes_with(&one, &q);
    };
    expect(cos, sin, &[table_batches, tokens, width]);
    if has_weights {
        let (q_weight, k_weight) = pair(4)?;
        expect(q_weight, k_weight, &[size]);
    }
    Ok(if fits { way } else { 0 })
}

/// The `directness` of a linear's tensors if the kernel takes them as they are, and else 0.
#[pyfunction]
pub fn linear_directness(x: Object, weight: Object, bias: Object, simulates: bool) -> PyResult<u8> {
    /// The values in 16 bytes. TMA takes rows that are a multiple of that apart.
    const PACKET: usize = 8;
    let way = way(&[&x, &weight, &bias], simulates)?;
    if way == 0 || weight.is_none() || torch::is_autocast(x.py())? {
        return Ok(0);
    }
    let (x, weight) = (Memory::of(&x)?, Memory::of(&weight)?);
    let Some([columns, width]) = shape(&weight) else {
        return Ok(0);
    };
    let bias = (!bias.is_none()).then(|| Memory::of(&bias)).transpose()?;
    let fits = x.dtype != Some(DType::F32)
        && weight.dtype == x.dtype
        && (columns | width) % PACKET == 0
        && sizes(&x.dimensions).last() == Some(width)
        && layout::is_contiguous(&x.dimensions)
        && layout::is_contiguous(&weight.dimensions)
        && bias.is_none_or(|it| it.dtype == x.dtype && shape(&it) == Some([columns]));
    Ok(if fits { way } else { 0 })
}

fn goes_with(companion: &Memory, input: &Memory) -> bool {
    companion.dtype == input.dtype || companion.dtype == Some(DType::F32)
}

fn shape<const RANK: usize>(tensor: &Memory) -> Option<[usize; RANK]> {
    let dimensions: &[Dimension; RANK] = tensor.dimensions.as_slice().try_into().ok()?;
    Some(dimensions.map(|(size, _)| size))
}

fn sizes(dimensions: &[Dimension]) -> impl Iterator<Item = usize> {
    dimensions.iter().map(|(size, _)| *size)
}
